import pytest
import torch
from torchvision.models.detection import FasterRCNN, MaskRCNN
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead, FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.rpn import RPNHead
from torchvision.models.resnet import BasicBlock, ResNet
from torchvision.ops import FrozenBatchNorm2d


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def images():
    generator = torch.Generator().manual_seed(1)
    return [torch.rand(3, 90, 120, generator=generator), torch.rand(3, 131, 101, generator=generator)]


@pytest.fixture
def targets():
    return [
        {"boxes": torch.tensor([[10.0, 12, 60, 50], [55, 30, 115, 85]]), "labels": torch.tensor([1, 2])},
        {"boxes": torch.tensor([[5.0, 8, 95, 120]]), "labels": torch.tensor([2])},
    ]


@pytest.fixture
def small_torchvision():
    """torchvision's Faster R-CNN with two classes on a ResNet-10, whose norms are not the identity."""

    def build(norm=FrozenBatchNorm2d, version=1, masks=False, **options):
        body, layers = ResNet(BasicBlock, [1, 1, 1, 1], norm_layer=norm), {f"layer{k + 1}": str(k) for k in range(4)}
        backbone = BackboneWithFPN(body, layers, [64, 128, 256, 512], 16, norm_layer=norm if version == 2 else None)
        heads = {"box_head": TwoMLPHead(16 * 49, 32), "box_predictor": FastRCNNPredictor(32, 3)}
        if version == 2:
            heads["box_head"] = FastRCNNConvFCHead((16, 7, 7), [16] * 4, [32], norm_layer=norm)
            heads["rpn_head"] = RPNHead(16, 3, conv_depth=2)
            for conv in heads["rpn_head"].conv:
                conv[0].weight.data *= 8  # or the proposals' scores would all but tie
        if masks:
            heads["mask_head"] = MaskRCNNHeads(16, [16] * 4, 1, norm_layer=norm if version == 2 else None)
            heads["mask_predictor"] = MaskRCNNPredictor(16, 16, 3)
        model = (MaskRCNN if masks else FasterRCNN)(backbone, **{"min_size": 96, "max_size": 160, **heads, **options})
        for name, tensor in (
            pair for one in model.modules() if isinstance(one, norm) for pair in one.state_dict().items()
        ):
            if tensor.dim() == 1:
                tensor.uniform_(*((0.5, 1.5) if name.endswith(("weight", "var")) else (-0.2, 0.2)))
        return model

    return build
