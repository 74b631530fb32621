"""The model's losses as a module of their own, compiled and spread over ranks where the run asks for that."""

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from detector.batch import Batch
from detector.errors import UserError
from detector.model.faster_rcnn import FasterRCNN
from detector.model.layers import running_statistics
from detector.runtime import ranks


class _Objective(nn.Module):
    def __init__(self, model: FasterRCNN, backend: str | None) -> None:
        super().__init__()
        self.model = model
        self.compiled = None if backend is None else torch.compile(model.losses, fullgraph=True, backend=backend)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        if self.compiled is None:
            return self.model.losses(batch)
        for tensor, dim in ((batch.images, 2), (batch.images, 3), (batch.gt_boxes, 1), (batch.gt_labels, 1)):
            torch._dynamo.maybe_mark_dynamic(tensor, dim)  # one graph for all image sizes and box counts
        # optimize_ddp would cut the graph up. Tiny maps and uneven micro-batches each take a graph, which may pass 8.
        with torch._dynamo.config.patch(optimize_ddp=False, recompile_limit=64):
            return self.compiled(batch)


def make_objective(model: FasterRCNN, device: torch.device, compile_backend: str | None) -> nn.Module:
    """A module from a Batch to its losses. On several GPUs this also synchronises the model's trained BatchNorms."""
    if compile_backend is not None:
        if compile_backend not in torch.compiler.list_backends(exclude_tags=()):
            raise UserError(f"compile_backend: torch.compile has no backend '{compile_backend}'.")
        if device.type == "cuda" and ranks.count() > 1 and running_statistics(model):
            raise UserError(
                "model.norm=bn cannot go with compile=true on several GPUs: synchronised BatchNorm waits for the "
                "other ranks in every layer, which breaks the graph.\nSet compile=false, or model.norm=frozen_bn or gn."
            )
        torch.compiler.reset()  # an earlier run's graphs would count towards the limit on recompiles
    objective = _Objective(model, compile_backend)
    if not distributed.is_initialized():
        return objective
    group = distributed.new_group(backend="nccl") if device.type == "cuda" else None
    if group is not None:
        nn.SyncBatchNorm.convert_sync_batchnorm(model, group)
    parallel = DistributedDataParallel(objective, process_group=group, gradient_as_bucket_view=True)
    parallel.broadcast_buffers = False  # as an argument, its name depends on PyTorch's version
    if group is None:
        parallel.register_comm_hook(None, _average_in_rank_order)
    return parallel


def _average_in_rank_order(state: None, bucket: distributed.GradBucket) -> torch.futures.Future[Tensor]:
    """Average in a fixed order. An all-reduce's depends on the buckets, which differ in the step after a resume."""
    gradients = bucket.buffer()
    parts = [torch.empty_like(gradients) for _ in range(ranks.count())]

    def average(gathered: torch.futures.Future[object]) -> Tensor:
        gathered.wait()  # raises if a rank has ended
        return gradients.copy_(sum(parts[1:], parts[0]) / len(parts))

    return distributed.all_gather(parts, gradients, async_op=True).get_future().then(average)
