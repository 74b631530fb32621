"""The training forward on tensors that claim to be on a GPU: CUDA's autocast rules, and no mix of devices."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from detector.batch import Batch
from detector.config.model import ModelConfig
from detector.model.faster_rcnn import FasterRCNN


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.blocking_copies, self.dtypes = [], {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.namespace == "prim":
            return result
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        copies = op.overloadpacket in (torch.ops.aten._to_copy, torch.ops.aten.copy_)
        crosses = len({x.device.type for x in tensors if x.dim() or copies}) > 1
        if (crosses and not (kwargs or {}).get("non_blocking")) or op is torch.ops.aten.lift_fresh.default:
            self.blocking_copies += [str(op)] * any(x.is_cuda for x in tensors)
        if tensors:
            self.dtypes.setdefault(op.name().partition(".")[0], set()).add(tensors[0].dtype)
        return result


@pytest.fixture
def cuda_autocast():
    """torch.autocast turns itself off where there is no GPU."""
    dtype = torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    yield
    torch.set_autocast_enabled("cuda", False)
    torch.set_autocast_dtype("cuda", dtype)


@pytest.mark.parametrize(
    ("dtype", "is_partial"),
    [(torch.float16, False), (torch.bfloat16, False), (torch.float16, True)],
    ids=["fp16", "bf16", "fp16-unlabelled"],
)
@pytest.mark.parametrize(
    "keys",
    [
        {"norm": "frozen_bn"},
        {"norm": "gn", "backbone": "resnet10"},
        {"norm": "frozen_bn", "backbone": "resnet10", "version": 2, "head_norm": "bn", "cascade_ious": (0.5, 0.6)},
        {"norm": "frozen_bn", "backbone": "resnet10", "roi_pooling": "deformable", "roi_aligned": False},
        {"norm": "gn", "backbone": "resnet10", "version": 2, "head_norm": "bn", "masks": True},
        {"norm": "gn", "backbone": "resnet10", "keypoints": True, "keypoint_convs": (8,), "rotated": True},
        {"norm": "frozen_bn", "backbone": "resnet10", "first_stage": "dense", "box_loss": "giou", "iou_aware": True},
    ],
    ids=["frozen_bn", "gn", "v2-cascade", "deformable-pooling", "masks", "keypoints-rotated", "dense"],
)
def test_training_forward_on_fake_cuda(cuda_autocast, dtype, is_partial, keys):
    torch.set_autocast_dtype("cuda", dtype)
    model = FasterRCNN(ModelConfig(**keys), ["a", "b"])
    with FakeTensorMode(), torch.no_grad():
        for module in model.modules():  # .to() cannot swap real tensors for fake ones
            for tensors in (module._parameters, module._buffers):
                for name, x in tensors.items():
                    if x is not None:
                        tensors[name] = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda")
        batch = Batch(
            torch.zeros(2, 800, 1344, 3, dtype=torch.uint8).permute(0, 3, 1, 2),
            torch.zeros(2, 2, dtype=torch.int64),
            torch.zeros(2, 32, 4),
            torch.zeros(2, 32, dtype=torch.int64),
        )
        if is_partial:
            batch = batch._replace(unlabelled=torch.zeros(2, 4, 2, dtype=torch.bool), seams=batch.sizes)
        batch = model.with_example_targets(batch)
        with Recorder() as recorder:
            losses = model.losses(batch.to(torch.device("cuda")))
        assert not recorder.blocking_copies
        with recorder:
            batch.sizes.to("cuda")
        assert recorder.blocking_copies
    assert [(loss.device.type, loss.dtype, loss.dim()) for loss in losses.values()] == [("cuda", torch.float32, 0)] * (
        2 + 2 * len(model.roi_heads.stages) + len(model.heads)
    )
    for op in ("aten::convolution", "aten::addmm", "detector::roi_align", "detector::deform_conv2d"):
        makes_mask_targets = model.config.masks and op == "detector::roi_align"
        assert recorder.dtypes[op] == ({dtype, torch.float32} if makes_mask_targets else {dtype}), op
    box_loss = "aten::maximum" if model.config.box_loss == "giou" else "aten::log"
    for op in ("aten::exp", box_loss, "aten::_log_softmax", "detector::match_boxes", "detector::nms"):
        assert recorder.dtypes[op] == {torch.float32}, op
