"""Whether a run uses CUDA graphs, and recording one."""

import gc
from contextlib import suppress

import torch

from detector.config.training import RunConfig
from detector.errors import UserError
from detector.model.faster_rcnn import FasterRCNN
from detector.ops.backend.launch import missing_reason
from detector.runtime import ranks
from detector.runtime.log import log
from detector.training.objective import trained_norms
from detector.training.replay import Recorder, StepFn


def recorder_for(model: FasterRCNN, config: RunConfig, device: torch.device) -> Recorder | None:
    """Return what records this run's graphs, or None if it has to do without."""
    if config.cuda_graph is False:
        return None
    obstacle = _obstacle(model, config, device)
    if ranks.highest(1 if obstacle else 0):  # they must all average their gradients in one way
        obstacle = obstacle or "another rank cannot record graphs"
    if obstacle and config.cuda_graph is True:
        raise UserError(f"cuda_graph=true, but {obstacle}.\nSet cuda_graph=auto, which then does without.")
    if obstacle and device.type == "cuda" and not config.compile:
        log.warning(f"Training runs without CUDA graphs, which is slower: {obstacle}.")
    return None if obstacle else _CudaRecorder(device)


def _obstacle(model: FasterRCNN, config: RunConfig, device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"the device is {device}"
    if config.compile:
        return "compile=true is set too"
    if ranks.count() > 1 and trained_norms(model):
        return "synchronised BatchNorm waits for the other ranks"
    return missing_reason("roi_align", device, torch.float32)  # the fallbacks wait for the device


class _CudaRecorder:
    """Its graphs share one pool of memory. They may replay in any order, since none leaves a result in it."""

    def __init__(self, device: torch.device) -> None:
        gc.collect()  # an earlier graph that is freed during a capture would void it
        self.device, self.pool, self.stream = device, torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def __call__(self, function: StepFn) -> StepFn:
        graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[self.device.index]
        spare_state = generator.clone_state()
        try:
            # thread_local leaves the loader free to pin memory meanwhile.
            with torch.cuda.stream(self.stream), torch.cuda.graph(graph, self.pool, self.stream, "thread_local"):
                function()
        except RuntimeError:
            # A capture that CUDA has voided leaves PyTorch's generator and allocator believing that it goes on.
            generator.graphsafe_set_state(spare_state)
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self.device.index, self.pool)
                torch._C._cuda_releasePool(self.device.index, self.pool)
            raise
        return graph.replay
