"""The model's losses as a module of their own, compiled and spread over ranks where the run asks for that."""

import warnings

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from detector.batch import Batch
from detector.errors import UserError
from detector.model.faster_rcnn import FasterRCNN
from detector.runtime import ranks


class _Objective(nn.Module):
    def __init__(self, model: FasterRCNN, backend: str | None) -> None:
        super().__init__()
        self.model, self.backend = model, backend
        self.losses = model.losses if backend is None else torch.compile(model.losses, fullgraph=True, backend=backend)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        if self.backend is not None:
            for tensor, dim in ((batch.images, 2), (batch.images, 3), (batch.gt_boxes, 1), (batch.gt_labels, 1)):
                torch._dynamo.maybe_mark_dynamic(tensor, dim)  # one graph for all image sizes and box counts
        return self.losses(batch)


def make_objective(model: FasterRCNN, device: torch.device, compile_backend: str | None) -> nn.Module:
    """A module from a Batch to its losses. On several GPUs this also synchronises the model's trained BatchNorms."""
    if compile_backend is not None:
        if compile_backend not in torch.compiler.list_backends(exclude_tags=()):
            raise UserError(f"compile_backend: torch.compile has no backend '{compile_backend}'.")
        torch.compiler.reset()  # the graphs of a sweep's earlier jobs would count towards the limit on recompiles
        torch._dynamo.config.optimize_ddp = False  # it would cut the graph into pieces
        # Tiny maps and uneven micro-batches each take a graph. Past the limit, 8 by default, fullgraph raises.
        torch._dynamo.config.recompile_limit = 64
    objective = _Objective(model, compile_backend)
    if ranks.count() == 1:
        return objective
    group = distributed.new_group(backend="nccl") if device.type == "cuda" else None
    if group is not None:
        nn.SyncBatchNorm.convert_sync_batchnorm(model, group)
    parallel = DistributedDataParallel(objective, process_group=group, gradient_as_bucket_view=True)
    parallel.broadcast_buffers = False  # as an argument, its name depends on PyTorch's version
    # They differ only along the unit axes of 1x1 kernels, where a stride means nothing.
    warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
    if group is None:
        parallel.register_comm_hook(None, _average_in_rank_order)
    return parallel


def _average_in_rank_order(state: None, bucket: distributed.GradBucket) -> torch.futures.Future[Tensor]:
    """A ring's order of summation depends on the buckets, which differ in the first step after a resume."""
    gradients = bucket.buffer()
    parts = [torch.empty_like(gradients) for _ in range(ranks.count())]
    gathered = distributed.all_gather(parts, gradients, async_op=True).get_future()
    return gathered.then(lambda done: (done.wait(), gradients.copy_(sum(parts[1:], parts[0]) / len(parts)))[1])
