"""The real client: mmdet's own configs, shrunk, under mmengine's runner on the COCO sample."""

import json
import math
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow
CONFIGS = {
    "mdconv": "dcnv2/faster-rcnn_r50-mdconv-c3-c5_fpn_1x_coco.py",
    "mdpool": "dcnv2/faster-rcnn_r50_fpn_mdpool_1x_coco.py",
    "masks": "mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py",
}
# Parameters that start at zero, and can only move by a gradient that has passed through the op in question.
MOVED_BY_THE_OP = {"mdconv": "conv_offset.weight", "mdpool": "0.offset_fc.4.weight", "masks": "fpn_convs.0.conv.bias"}
STEPS, WIDTH = 3, 16
ON_GPU = torch.cuda.is_available()  # mmengine then takes it


@pytest.fixture(scope="module")
def shipped(mmcv_ops):
    """The folder with mmdet's configs and tools."""
    return Path(pytest.importorskip("mmdet").__file__).parent / ".mim"


def shrunk_config(path, data, work_dir):
    from mmengine import Config

    config = Config.fromfile(path)
    model, roi_head = config.model, config.model.roi_head
    model.backbone.update(base_channels=4, init_cfg=None, frozen_stages=-1, norm_eval=False, zero_init_residual=False)
    model.neck.update(in_channels=[16, 32, 64, 128], out_channels=WIDTH)
    model.rpn_head.update(in_channels=WIDTH, feat_channels=WIDTH)
    roi_head.bbox_roi_extractor.out_channels = WIDTH
    roi_head.bbox_head.update(in_channels=WIDTH, fc_out_channels=32)
    if "output_channels" in roi_head.bbox_roi_extractor.roi_layer:
        roi_head.bbox_roi_extractor.roi_layer.update(output_channels=WIDTH, deform_fc_channels=32)
    if "mask_head" in roi_head:
        roi_head.mask_roi_extractor.out_channels = WIDTH
        roi_head.mask_head.update(in_channels=WIDTH, conv_out_channels=WIDTH, num_convs=1)
    model.train_cfg.rpn_proposal.update(nms_pre=200, max_per_img=100)
    model.train_cfg.rcnn.sampler.num = 32
    model.test_cfg.rpn.update(nms_pre=100, max_per_img=20)
    model.test_cfg.rcnn.update(score_thr=0, max_per_img=5)
    for loader, images in [(config.train_dataloader, 2 * STEPS), (config.val_dataloader, 2)]:
        loader.update(num_workers=0, persistent_workers=False)
        loader.dataset.update(data_root=str(data), indices=images)
        next(step for step in loader.dataset.pipeline if step.type == "Resize").scale = (160, 128)
    config.train_dataloader.batch_sampler = None
    config.test_dataloader = config.val_dataloader
    config.val_evaluator.ann_file = str(data / "annotations" / "instances_val2017.json")
    config.train_cfg.max_epochs = config.default_hooks.logger.interval = 1
    config.visualizer.name = work_dir.name  # mmengine keeps one for each name, and it writes the log
    config.update(work_dir=str(work_dir), log_level="WARNING", randomness={"seed": 0})
    return config


def autocast_wrapper(dtype):
    """The settings of an optimizer wrapper with autocast. mmengine's own refuses to run without a GPU."""
    from mmengine.optim import OptimWrapper

    class CpuAutocastWrapper(OptimWrapper):
        @contextmanager
        def optim_context(self, model):
            with super().optim_context(model), torch.autocast("cpu", dtype):
                yield

    return {"type": "AmpOptimWrapper", "dtype": dtype, "loss_scale": 64.0} if ON_GPU else {"type": CpuAutocastWrapper}


def logged(work_dir):
    [scalars] = work_dir.glob("*/vis_data/scalars.json")
    return [json.loads(line) for line in scalars.read_text().splitlines()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CONFIGS)
def test_trains_validates_and_predicts(shipped, real_data, tmp_path, name, dtype):
    from mmdet.apis import inference_detector
    from mmengine.runner import Runner

    data = real_data / "coco_sample"
    runner = Runner.from_cfg(shrunk_config(shipped / "configs" / CONFIGS[name], data, tmp_path))
    if dtype != torch.float32:
        runner.optim_wrapper.update(autocast_wrapper(dtype))
    seen = set()
    pooling = runner.model.roi_head.bbox_roi_extractor.roi_layers[0]
    pooling.register_forward_hook(lambda layer, args, _: seen.add((layer.training, args[0].dtype, args[1].dtype)))
    model = runner.train()

    *steps, validation = logged(tmp_path)
    assert len(steps) == STEPS and all(0 < step["loss"] < math.inf for step in steps)
    assert ("coco/segm_mAP" if name == "masks" else "coco/bbox_mAP") in validation
    assert seen == {(True, dtype, torch.float32), (False, torch.float32, torch.float32)}
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    moved = [parameter.any() for key, parameter in model.named_parameters() if key.endswith(MOVED_BY_THE_OP[name])]
    assert moved and all(moved)

    model.cfg = runner.cfg
    with torch.autocast("cuda" if ON_GPU else "cpu", dtype, enabled=dtype != torch.float32):
        found = inference_detector(model.eval(), str(min((data / "val2017").iterdir()))).pred_instances
    assert found.bboxes.shape == (5, 4) and found.bboxes.dtype == torch.float32 and found.bboxes.isfinite().all()
    assert ("masks" in found) == (name == "masks")


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_mmdet_rounds_neither_proposals_nor_rois(shipped, half):
    from mmdet.models import RPNHead, SingleRoIExtractor
    from mmengine import ConfigDict

    torch.manual_seed(0)
    anchors = {"type": "mmdet.AnchorGenerator", "scales": [8], "ratios": [0.5], "strides": [16]}
    coder, losses = {"type": "DeltaXYWHBBoxCoder"}, {"type": "CrossEntropyLoss", "use_sigmoid": True}
    head = RPNHead(4, anchor_generator=anchors, bbox_coder=coder, loss_cls=losses)
    settings = ConfigDict(nms_pre=50, max_per_img=9, min_bbox_size=0, nms={"type": "nms", "iou_threshold": 0.7})
    scores, deltas, features = (torch.randn(1, channels, 8, 90).to(half) for channels in (1, 4, 4))
    extractor = SingleRoIExtractor({"type": "RoIAlign", "output_size": 3}, 4, [16])

    def run(dtype):
        images = [{"img_shape": (128, 1440)}]
        [found] = head.predict_by_feat([scores.to(dtype)], [deltas.to(dtype)], batch_img_metas=images, cfg=settings)
        return found.bboxes, extractor([features.to(dtype)], torch.nn.functional.pad(found.bboxes, (1, 0))).to(half)

    torch.testing.assert_close(run(half), run(torch.float32), rtol=0, atol=0)


def test_mmdets_own_script_under_torchrun_with_spawned_workers_and_resumed(shipped, real_data, tmp_path):
    config = shrunk_config(shipped / "configs" / CONFIGS["mdconv"], real_data / "coco_sample", tmp_path)
    config.env_cfg.mp_cfg.mp_start_method = "spawn"
    config.train_dataloader.num_workers = 1
    config.dump(tmp_path / "config.py")
    train = ["-m", "detector.compat", shipped / "tools" / "train.py", tmp_path / "config.py"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=1"]  # more need GPUs
    subprocess.run([sys.executable, *torchrun, *train], env=environment, check=True)
    assert (tmp_path / "epoch_1.pth").is_file()
    longer = ["--cfg-options", "train_cfg.max_epochs=2", "train_dataloader.num_workers=0"]
    subprocess.run([sys.executable, *train, "--resume", *longer], env=environment, check=True)
    assert (tmp_path / "epoch_2.pth").is_file()
