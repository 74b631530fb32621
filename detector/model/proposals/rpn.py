"""The region proposal network (RPN): the first stage, which scores and moves anchors to propose boxes."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from detector.batch import COARSEST_STRIDE, Batch, round_up
from detector.config.model import ModelConfig
from detector.model.boxes import ANCHOR_DELTA_WEIGHTS, Proposals, encode, take
from detector.model.layers.conv_linear import Conv
from detector.model.layers.folding import conv_norm, fold_layers, is_unmodified
from detector.model.losses import regression_loss, weighted
from detector.model.parts import SampledRois, Tensors
from detector.model.postprocess import select_proposals
from detector.model.proposals.anchors import AnchorGrid, Anchors
from detector.model.sampling import sample
from detector.model.unlabelled import may_be_unlabelled
from detector.ops.cpu.widened import conv2d, linear
from detector.ops.match import match_boxes
from detector.ops.reference import IGNORED
from detector.ops.roi_align import pyramid_roi_align
from detector.ops.tensors import compute_dtype, wide_dtype


class RegionProposalNetwork(nn.Module):
    """A `FirstStage` with anchors."""

    def __init__(self, config: ModelConfig, padding: int = COARSEST_STRIDE) -> None:
        """The levels are of images whose sides were padded to multiples of `padding`."""
        super().__init__()
        self.config, self.padding = config, padding
        self.anchors = AnchorGrid(config)
        self.conv = Conv(config.fpn_channels, config.fpn_channels, 3)
        self.conv2 = Conv(config.fpn_channels, config.fpn_channels, 3) if config.version == 2 else None
        # Per anchor: the objectness logit, then four deltas.
        self.predictor = Conv(config.fpn_channels, 5 * len(config.anchor_ratios), 1)
        for layer in self.layers():
            nn.init.normal_(layer.get_parameter("weight"), std=0.01)
            nn.init.zeros_(layer.get_parameter("bias"))

    def layers(self) -> list[Conv]:
        return [layer for layer in (self.conv, self.conv2, self.predictor) if layer is not None]

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        """Return each level's predictions [B, its anchors, 5]."""
        folds = fold_layers([(layer, None) for layer in self.layers()], compute_dtype(levels[0]))
        predictions = []
        for features in levels:
            hidden = conv_norm(self.conv, None, features, folds, relu=True)
            if self.conv2 is not None:
                hidden = conv_norm(self.conv2, None, hidden, folds, relu=True)
            output = conv_norm(self.predictor, None, hidden, folds)
            predictions.append(output.permute(0, 2, 3, 1).reshape(features.shape[0], -1, 5))
        return predictions

    def propose(
        self, levels: list[Tensor], predictions: list[Tensor], batch: Batch, config: ModelConfig, training: bool
    ) -> tuple[Proposals, Anchors]:
        """Return the best boxes, and the anchors for `losses`. `config` has the detector's current limits."""
        height, width = (round_up(side, self.padding) for side in batch.images.shape[2:])
        anchors = self.anchors(levels, height, width, wide_dtype(levels[0].dtype))
        with torch.no_grad():
            proposals, _ = select_proposals(predictions, anchors.boxes, batch.sizes, config, training)
        lacks_gradients = torch.is_grad_enabled() and not predictions[0].requires_grad
        if training and lacks_gradients and recomputes_sampled_anchors(self):
            return proposals, anchors
        return proposals, Anchors(anchors.boxes, anchors.cells, predictions)

    def losses(self, levels: list[Tensor], anchors: Anchors, batch: Batch, rois: SampledRois | None) -> Tensors:
        """Return the objectness loss and the box loss of a random sample of the anchors."""
        config = self.config
        thresholds = config.rpn_negative_iou, config.rpn_positive_iou
        matches = match_boxes(anchors.boxes, batch.gt_boxes, batch.gt_labels > 0, *thresholds, rescue=True)
        if rois is not None:
            matches = matches.where((matches >= 0) | ~may_be_unlabelled(anchors.boxes, rois, batch), IGNORED)
        samples = sample(matches, config.rpn_samples, config.rpn_positive_fraction)
        if anchors.predictions is None:
            predictions = self.predict_at(levels, anchors, samples.index)
        else:
            predictions = take(torch.cat(anchors.predictions, 1), samples.index)
        predictions = predictions.to(anchors.boxes.dtype)

        objectness = functional.binary_cross_entropy_with_logits(
            predictions[..., 0], samples.positive.to(predictions.dtype), reduction="none"
        )
        gt_deltas = encode(take(batch.gt_boxes, samples.gt_index), anchors.boxes[samples.index], ANCHOR_DELTA_WEIGHTS)
        regression = regression_loss(predictions[..., 1:], gt_deltas, samples.positive, config.box_loss)
        sums = {"loss_objectness": objectness.where(samples.valid, 0).sum(), "loss_rpn_box_reg": regression}
        return weighted({name: loss / samples.total for name, loss in sums.items()}, config)

    def predict_at(self, levels: list[Tensor], anchors: Anchors, index: Tensor) -> Tensor:
        """Return what `forward` gives for the anchors `index` [B, S], as [B, S, 5], from the patches that they see.

        The loss needs only a few hundred anchors, so this saves a backward pass over the whole pyramid. It reads the
        layers' weights without calling them, which is right only where `recomputes_sampled_anchors` says so.
        """
        anchors_per_cell = len(self.config.anchor_ratios)
        cells = anchors.cells.index_select(0, index.flatten() // anchors_per_cell)
        image = torch.arange(index.shape[0], device=index.device)[:, None].expand_as(index).flatten()
        patches, last_conv = _patches(levels, image, cells, radius=1 if self.conv2 is None else 2), self.conv
        if self.conv2 is not None:
            patches = conv2d(patches, self.conv.weight, self.conv.bias).relu()
            patches, last_conv = _zero_outside_the_map(patches, cells), self.conv2

        # On a 3x3 patch, a 3x3 convolution is a linear layer.
        flat_patches = patches.permute(0, 2, 3, 1).flatten(1)
        hidden = linear(flat_patches, last_conv.weight.permute(0, 2, 3, 1).flatten(1), last_conv.bias).relu()
        of_cells = linear(hidden, self.predictor.weight.flatten(1), self.predictor.bias)
        place_in_cell = (index % anchors_per_cell)[..., None]
        return take(of_cells.reshape(*index.shape, anchors_per_cell, 5), place_in_cell).squeeze(2)


def recomputes_sampled_anchors(rpn: object) -> bool:
    """Return whether `rpn` is our RPN with our layers, so that its loss may use `predict_at` in place of `forward`."""
    if not isinstance(rpn, RegionProposalNetwork) or not is_unmodified(rpn, RegionProposalNetwork):
        return False
    *hidden_layers, predictor = rpn.layers()
    if not all(is_unmodified(layer, Conv) for layer in (*hidden_layers, predictor)):
        return False
    return predictor.kernel_size == (1, 1) and all(layer.kernel_size == (3, 3) for layer in hidden_layers)


def _patches(levels: list[Tensor], image: Tensor, cells: Tensor, radius: int) -> Tensor:
    """Cut out the square of features [S, C, side, side] around each of the `cells` of `Anchors`."""
    level, x, y = cells[:, :3].unbind(1)
    side = 2 * radius + 1
    # RoIAlign with one sample at each pixel's centre is a gather whose backward sums in fp32.
    rois = torch.stack([image, x - radius, y - radius, x + (radius + 1), y + (radius + 1)], 1)
    patches = pyramid_roi_align(levels, [1.0] * len(levels), rois, level, (side, side), 1, True)
    return _zero_outside_the_map(patches, cells)


def _zero_outside_the_map(patches: Tensor, cells: Tensor) -> Tensor:
    """Set the pixels of `patches` that lie outside their level to zero, as a convolution's padding would be."""
    radius = patches.shape[2] // 2
    steps = torch.arange(-radius, radius + 1, device=cells.device)
    cells_before, cells_after = cells[:, 1:3, None], cells[:, 3:5, None]
    inside = (steps >= -cells_before) & (steps <= cells_after)  # [S, x and y, side]
    return patches.where(inside[:, 1, None, :, None] & inside[:, 0, None, None, :], 0)
