"""The model's losses as a module of their own, compiled and spread over ranks where the run asks for that."""

from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from detector.batch import Batch
from detector.config.training import RunConfig
from detector.errors import UserError
from detector.model.faster_rcnn import FasterRCNN
from detector.model.layers.norms import BatchNorm, running_statistics
from detector.ops.backend.launch import missing_reason
from detector.runtime import ranks
from detector.runtime.torch_private import dynamo_settings, mark_dynamic


class _Objective(nn.Module):
    def __init__(self, model: FasterRCNN, backend: str | None) -> None:
        super().__init__()
        self.model = model
        self.compiled = None if backend is None else torch.compile(model.losses, fullgraph=True, backend=backend)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        if self.compiled is None:
            return self.model.losses(batch)
        for tensor, dim in ((batch.images, 2), (batch.images, 3), (batch.gt_boxes, 1), (batch.gt_labels, 1)):
            mark_dynamic(tensor, dim)  # one graph for all image sizes and box counts
        for per_object in batch.columns.values():
            mark_dynamic(per_object, 1)
        # optimize_ddp would split the graph. Tiny maps and uneven micro-batches may exceed the 8 default recompiles.
        with dynamo_settings(optimize_ddp=False, recompile_limit=64):
            return self.compiled(batch)


def make_objective(model: FasterRCNN, config: RunConfig, device: torch.device, uses_ddp: bool) -> nn.Module:
    """Return a module from a Batch to its losses.

    With `uses_ddp`, its backward averages the ranks' gradients, and on GPUs `trained_norms` are synchronised.
    """
    compile_backend = config.compile_backend if config.compile else None
    if compile_backend is not None:
        if compile_backend not in torch.compiler.list_backends(exclude_tags=()):
            raise UserError(f"compile_backend: torch.compile has no backend '{compile_backend}'.")
        if device.type == "cuda" and ranks.count() > 1 and trained_norms(model):
            raise UserError(
                "model.norm=bn cannot go with compile=true on several GPUs: synchronised BatchNorm waits for the other "
                "ranks, which breaks the graph.\n"
                "Set compile=false, or model.norm and model.head_norm to frozen_bn or gn."
            )
        if model.config.recompute and (model.config.from_timm or running_statistics(model.backbone)):
            raise UserError("compile=true goes with model.recompute only on our ResNets without trained BatchNorm.")
        if reason := missing_reason("roi_align", device, torch.float32):
            raise UserError(f"compile=true needs our kernels, but {reason}.\nSet compile=false.")
        torch.compiler.reset()  # an earlier run's graphs would count towards the limit on recompiles
    objective = _Objective(model, compile_backend)
    if not (uses_ddp and distributed.is_initialized()):
        return objective
    group = gradient_group(device)
    if group is not None:
        for name, norm in trained_norms(model).items():
            model.set_submodule(name, nn.SyncBatchNorm.convert_sync_batchnorm(norm, group))
    parallel = DistributedDataParallel(objective, process_group=group, gradient_as_bucket_view=True)
    parallel.broadcast_buffers = False  # as an argument, its name depends on PyTorch's version
    if group is None or config.deterministic:
        parallel.register_comm_hook(group, _average_in_rank_order)
    return parallel


def gradient_group(device: torch.device) -> Any:
    """NCCL for GPUs, or else None, which is the ranks' own group. All ranks call it together."""
    return distributed.new_group(backend="nccl") if device.type == "cuda" and distributed.is_initialized() else None


def trained_norms(model: FasterRCNN) -> dict[str, nn.Module]:
    """Return the norms that SyncBatchNorm can replace. The RoI heads' skip padding, and timm's hold an activation."""
    plain = BatchNorm, nn.BatchNorm2d
    return {name: module for name, module in model.named_modules() if type(module) in plain and module.training}


def _average_in_rank_order(group: Any, bucket: distributed.GradBucket) -> torch.futures.Future[Tensor]:
    """Average in a fixed order. An all-reduce sums by buckets, which differ in the step after a resume."""
    gradients = bucket.buffer()
    parts = [torch.empty_like(gradients) for _ in range(ranks.count())]

    def average(gathered: torch.futures.Future[object]) -> Tensor:
        gathered.wait()  # raises if a rank has ended
        return gradients.copy_(sum(parts[1:], parts[0]) / len(parts))

    return distributed.all_gather(parts, gradients, group, async_op=True).get_future().then(average)
