"""A first stage that is a detector in its own right, as in CenterNet2: `model.first_stage=dense`.

Every cell predicts one box and how well it fits an object. Unlike an RPN's, that score is trained on all cells, and so
is good enough to enter the final score and to make do with a tenth of the proposals.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from detector.batch import Batch
from detector.config.model import ModelConfig
from detector.model.boxes import ANCHOR_DELTA_WEIGHTS, Proposals, decode, giou_loss, take
from detector.model.layers.conv_linear import Conv
from detector.model.layers.folding import conv_norm, fold_layers
from detector.model.layers.norms import make_norm
from detector.model.losses import weighted
from detector.model.parts import SampledRois, Tensors
from detector.model.postprocess import select_proposals
from detector.model.proposals.task_aligned import Grid, assign
from detector.model.unlabelled import may_be_unlabelled
from detector.ops.tensors import compute_dtype, wide_dtype

_CONVOLUTIONS = 2
_ANCHOR_CELLS = 4  # a cell's box is predicted relative to a square of this many cells
_INITIAL_SCORE = 0.01


class DenseOutputs(NamedTuple):
    predictions: Tensor  # [B, N, 5]: a logit and four deltas for each cell of all levels
    anchors: Tensor  # [N, 4]


class DenseStage(nn.Module):
    """A `FirstStage`, in the place of `RegionProposalNetwork`."""

    def __init__(self, config: ModelConfig, strides: Sequence[int]) -> None:
        """`strides` are those of the pyramid's first levels."""
        super().__init__()
        self.config, self.strides, channels = config, list(strides), config.fpn_channels
        self.convs = nn.ModuleList(Conv(channels, channels, 3, bias=False) for _ in range(_CONVOLUTIONS))
        self.norms = nn.ModuleList(make_norm("gn", channels, config) for _ in self.convs)
        self.predictor = Conv(channels, 5, 1)
        self.sigmoid = nn.Sigmoid()  # a module, so that an export's check can read the proposals' scores
        for weight in self.convs.parameters():
            nn.init.kaiming_uniform_(weight)
        nn.init.normal_(self.predictor.weight, std=0.01)
        initial_logit = math.log(_INITIAL_SCORE / (1 - _INITIAL_SCORE))
        self.predictor.bias = nn.Parameter(torch.tensor([initial_logit, 0, 0, 0, 0]))

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        """Return the predictions [B, its cells, 5] of each level but the coarsest."""
        folds = fold_layers([*zip(self.convs, self.norms), (self.predictor, None)], compute_dtype(levels[0]))
        predictions = []
        for hidden in levels[: len(self.strides)]:
            for conv, norm in zip(self.convs, self.norms):
                hidden = conv_norm(conv, norm, hidden, folds, relu=True)
            output = conv_norm(self.predictor, None, hidden, folds)
            predictions.append(output.permute(0, 2, 3, 1).reshape(hidden.shape[0], -1, 5))
        return predictions

    def propose(
        self, levels: list[Tensor], predictions: list[Tensor], batch: Batch, config: ModelConfig, training: bool
    ) -> tuple[Proposals, DenseOutputs]:
        """Return the best boxes after one NMS over all levels, with their scores, and what `losses` needs."""
        anchors = torch.cat([_anchors(grid, levels[0]) for grid in self._grids(levels)])
        joined = torch.cat(predictions, 1).to(anchors.dtype)
        with torch.no_grad():
            proposals, logits = select_proposals([joined], anchors, batch.sizes, config, training)
        return proposals._replace(scores=self.sigmoid(logits)), DenseOutputs(joined, anchors)

    def losses(self, levels: list[Tensor], outputs: DenseOutputs, batch: Batch, rois: SampledRois | None) -> Tensors:
        """Return the quality focal loss of all cells, and the GIoU loss of those that were assigned an object."""
        predictions, anchors = outputs
        cells, targets = assign(predictions, anchors, self._grids(levels), batch)
        total = targets.sum().clamp(min=1)

        logits = predictions[..., 0]
        wanted = torch.zeros_like(logits).scatter_reduce(1, cells.flatten(1), targets.flatten(1), "amax")
        cross_entropy = functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        focal = cross_entropy * (logits.sigmoid() - wanted).square()
        if rois is not None:
            boxes = decode(predictions[..., 1:].detach(), anchors, ANCHOR_DELTA_WEIGHTS)
            focal = focal.where((wanted > 0) | ~may_be_unlabelled(boxes, rois, batch), 0)

        deltas = take(predictions[..., 1:], cells.flatten(1)).unflatten(1, cells.shape[1:])
        box_errors = giou_loss(decode(deltas, anchors[cells], ANCHOR_DELTA_WEIGHTS), batch.gt_boxes[:, :, None])
        losses = {"loss_objectness": focal.sum() / total, "loss_rpn_box_reg": (box_errors * targets).sum() / total}
        return weighted(losses, self.config)

    def _grids(self, levels: list[Tensor]) -> list[Grid]:
        return [Grid(level.shape[2], level.shape[3], stride) for level, stride in zip(levels, self.strides)]


def _anchors(grid: Grid, features: Tensor) -> Tensor:
    """Return the square around each cell's centre, by row and column."""
    dtype, device = wide_dtype(features.dtype), features.device
    y = torch.arange(grid.rows, device=device)[:, None]
    x = torch.arange(grid.columns, device=device)
    centres = torch.stack(torch.broadcast_tensors(x, y), -1).view(-1, 2).to(dtype) + 0.5
    return torch.cat([centres - _ANCHOR_CELLS / 2, centres + _ANCHOR_CELLS / 2], 1) * grid.stride
