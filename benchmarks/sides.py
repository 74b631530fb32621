"""torchvision's Faster R-CNN or Mask R-CNN and ours, with the same weights, each ready to take a training step."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
import torchvision
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import detector
from benchmarks.measure import Work
from benchmarks.scenes import CLASSES, Scenes, ellipses, make_scenes
from detector.batch import Batch, pad_batch, round_up
from detector.config.training import RunConfig, TrainConfig
from detector.loading.sample_masks import MASK_SIDE
from detector.model.faster_rcnn import FasterRCNN
from detector.runtime.devices import autocast
from detector.training.graphed_step import make_stepper

LEARNING_RATE = 0.0  # the weights stay as they are, so every round does the same work
_TRAIN = TrainConfig(optimizer="sgd", weight_decay=1e-4, clip_norm=None, loss_scale=128.0)
_TOY_HEADS = {"box_batch_size_per_image": 48, "rpn_post_nms_top_n_test": 8}


@dataclass
class Side:
    model: nn.Module
    device: torch.device
    precision: str
    scenes: Scenes
    losses: Callable[[], dict[str, Tensor]]
    step: Work

    def forward_and_backward(self) -> None:
        torch.stack(list(self.losses().values())).sum().backward()
        self.model.zero_grad()

    @torch.no_grad()
    def infer(self) -> None:
        with autocast(self.device, self.precision):
            self.model.eval()([image.to(self.device) / 255 for image in self.scenes.images])
        self.model.train()


class TorchvisionDCN(torchvision.ops.DeformConv2d):
    """DCNv2 in place of a plain convolution, on torchvision's op. Its offsets follow the features, and are not zero."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__(conv.in_channels, conv.out_channels, 3, conv.stride[0], 1, bias=False)
        self.weight = nn.Parameter(2 * conv.weight.detach())  # the mask is about 0.5
        self.conv_offset_mask = nn.Conv2d(conv.in_channels, 27, 3, conv.stride[0], 1)
        nn.init.normal_(self.conv_offset_mask.weight, std=0.01)

    def forward(self, input: Tensor) -> Tensor:
        offset, mask = self.conv_offset_mask(input).split(18, 1)
        return super().forward(input, offset, mask.sigmoid())


def backbone_weights(backbone: str, try_imagenet: bool) -> tuple[Mapping[str, Tensor], str]:
    """ImageNet's if they are cached or can be fetched, or else seeded ones; and which of the two."""
    if try_imagenet:
        try:
            model = detector.build("r50_fpn", CLASSES, "imagenet", backbone=backbone)
        except detector.UserError:
            pass
        else:
            return model.get_submodule("backbone").state_dict(), "ImageNet"
    return _seeded_weights(backbone), "seeded"


@torch.no_grad()
def _seeded_weights(backbone: str) -> Mapping[str, Tensor]:
    """Random weights, with the statistics of one batch. Without those, activations double in every block."""
    torch.manual_seed(0)
    resnet = torchvision.models.get_model(backbone, norm_layer=lambda width: nn.BatchNorm2d(width, momentum=1.0))
    for stage in (resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4):
        for block in stage:  # small residuals, or a deep random network amplifies rounding errors
            getattr(block, "bn3", block.bn2).weight.fill_(0.2)
    images = torch.stack(make_scenes(2, (128, 128), objects=5).images) / 255
    resnet.train()((images - 0.45) / 0.225)
    unused = ("fc.weight", "fc.bias", "num_batches_tracked")
    return {name: tensor for name, tensor in resnet.state_dict().items() if not name.endswith(unused)}


def make_models(
    backbone: str, weights: Mapping[str, Tensor], size: tuple[int, int], dcn: bool, toy: bool, masks: bool = False
) -> tuple[nn.Module, nn.Module]:
    """torchvision's model with COCO's 91 labels, and ours."""
    torch.manual_seed(0)
    pyramid = resnet_fpn_backbone(backbone_name=backbone, weights=None, trainable_layers=3)
    pyramid.body.load_state_dict(weights)
    family = detection.MaskRCNN if masks else detection.FasterRCNN
    theirs = family(pyramid, 91, min_size=size[0], max_size=size[1], **(_TOY_HEADS if toy else {}))
    if masks:  # torchvision's own start gives logits of any size, and so a loss that depends on the samples
        nn.init.normal_(theirs.roi_heads.mask_predictor.mask_fcn_logits.weight, std=0.001)
    ours = detector.from_torchvision(theirs)
    if not dcn:
        return theirs, ours
    for block in (*pyramid.body.layer2, *pyramid.body.layer3, *pyramid.body.layer4):
        block.conv2 = TorchvisionDCN(block.conv2)
    deformable = FasterRCNN(replace(ours.config, dcn_stages=(3, 4, 5)), ours.classes)
    deformable.load_state_dict(ours.state_dict() | pyramid.body.state_dict(prefix="backbone."))
    return theirs, deformable


def their_side(model: nn.Module, scenes: Scenes, device: torch.device, precision: str) -> Side:
    model.to(device).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained, LEARNING_RATE, _TRAIN.momentum, weight_decay=_TRAIN.weight_decay)
    scaler = torch.amp.GradScaler(device.type, _TRAIN.loss_scale, enabled=precision == "fp16")

    def losses() -> dict[str, Tensor]:
        with autocast(device, precision):
            return model(*scenes.on(device))

    def step() -> None:
        scaler.scale(torch.stack(list(losses().values())).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return Side(model, device, precision, scenes, losses, step)


def our_side(model: nn.Module, scenes: Scenes, device: torch.device, precision: str, **keys: object) -> Side:
    """The step is that of `detector train`, with these further keys."""
    stepper = make_stepper(copy.deepcopy(model), RunConfig(precision=precision, train=_TRAIN, **keys), device)
    batch = padded(scenes, device)

    def losses() -> dict[str, Tensor]:
        with autocast(device, precision):
            return stepper.model.losses(batch.to(device))

    return Side(stepper.model, device, precision, scenes, losses, lambda: stepper.step([batch], LEARNING_RATE))


def padded(scenes: Scenes, device: torch.device) -> Batch:
    """The batch as the loader hands it over: on the host, and pinned for a GPU."""
    boxes, labels = ([target[name] for target in scenes.targets] for name in ("boxes", "labels"))
    batch = pad_batch(scenes.images, boxes, labels, *map(round_up, scenes.images[0].shape[1:]))
    if "masks" in scenes.targets[0]:
        bitmap = 255 * ellipses(torch.tensor([[0, 0, MASK_SIDE, MASK_SIDE]]), MASK_SIDE, MASK_SIDE)
        batch = batch.with_columns([{"masks": bitmap.expand(len(one), -1, -1), "has_mask": one > 0} for one in labels])
    return batch.map(torch.Tensor.pin_memory) if device.type == "cuda" else batch
