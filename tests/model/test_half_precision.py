"""The model in half precision, as people call it from their own code."""

import pytest
import torch
from torchvision.ops import box_iou

import detector
from detector.config.data import DataConfig
from detector.datasets.splits import load_val
from detector.loading.decoding import DecodedImage

HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
DEVICES = pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param(
            "cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
        ),
    ],
)


@pytest.fixture(scope="module")
def samples(shapes):
    val = load_val(DataConfig(val=str(shapes / "val.json")), ["circle", "square", "triangle"])[0]
    targets = [dict(zip(("boxes", "labels"), map(torch.from_numpy, val.targets(index)))) for index in range(4)]
    return [DecodedImage.of(*val.decode(index)).pixels / 255 for index in range(4)], targets


@DEVICES
@HALVES
def test_half_model_takes_fp32_images_infers_and_runs_backward(trained, samples, dtype, device):
    images, targets = samples
    expected = detector.load(trained)(images)
    model = detector.load(trained).to(device, dtype)
    for found, wanted in zip(model(images), expected, strict=True):
        assert found["boxes"].dtype == found["scores"].dtype == torch.float32
        sure = wanted["scores"] > 0.5
        assert sure.any()
        assert (box_iou(wanted["boxes"][sure], found["boxes"].cpu()).amax(1) > 0.8).all()

    losses = model.train()(images, targets)
    assert {loss.dtype for loss in losses.values()} == {torch.float32}
    sum(losses.values()).backward()
    for name, parameter in model.named_parameters():
        assert parameter.grad.dtype == dtype and parameter.grad.isfinite().all(), name


@HALVES
def test_batch_norm_statistics_and_anchors_survive_half(hub_weights, images, dtype):
    weights = hub_weights("timm/resnet18.a1_in1k")
    model = detector.build("r18_lite_dcn", ["a"], weights, min_size=64, anchor_sizes=[33, 65, 257, 1027, 4099]).eval()
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    model.to(dtype)
    torch.testing.assert_close(dict(model.named_buffers()), before, rtol=0, atol=0)
    assert model.backbone.conv1.weight.dtype == dtype
    found = model(images)[0]
    assert len(found["boxes"]) and found["boxes"].isfinite().all()


@DEVICES
@HALVES
@pytest.mark.parametrize("norm", ["gn", "bn"])
def test_hand_written_loop_trains_and_every_parameter_gets_a_gradient(samples, dtype, norm, device):
    model = detector.build("tiny", ["circle", "square", "triangle"], min_size=64, stem_channels=8, norm=norm).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    scaler, history = torch.amp.GradScaler(device, 256.0), []
    for _ in range(20):
        optimizer.zero_grad()
        with torch.autocast(device, dtype):
            losses = model(*samples)
        scaler.scale(sum(losses.values())).backward()
        scaler.step(optimizer)
        scaler.update()
        history.append(sum(losses.values()).item())
    assert list(losses) == ["loss_classifier", "loss_box_reg", "loss_objectness", "loss_rpn_box_reg"]
    assert history[-1] < 0.8 * history[0]
    for name, parameter in model.named_parameters():
        assert parameter.grad.dtype == torch.float32 and parameter.grad.isfinite().all(), name
    assert all(parameter.grad.any() for name, parameter in model.named_parameters() if "offset" in name)


@HALVES
def test_autocast_saves_half_activations(images, targets, small_torchvision, dtype):
    model, saved = detector.from_torchvision(small_torchvision()), []
    weights = {parameter.data_ptr() for parameter in model.parameters()}
    recording = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    with recording, torch.autocast("cpu", dtype):
        model(images, targets)
    maps = [x for x in saved if x.dim() == 4 and len(x) == 2 and x.is_floating_point() and x.data_ptr() not in weights]
    assert len(maps) > 20
    assert {x.dtype for x in maps if x.shape[-1] > 5} == {dtype}
