import pytest
import torch

import detector
from detector.config.model import ModelConfig
from detector.model.heads import pooler as poolers
from detector.model.heads.pooler import DeformablePooler, Pooler
from tests.model.test_cascade import SMALL
from tests.ops.support import HALVES, NEEDS_GPU, assert_close, random_boxes, with_gradients
from tests.ops.test_deform_roi_pool import by_definition

STRIDES = (4, 8, 16, 32)
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
SAMPLINGS = pytest.mark.parametrize(("aligned", "ratio"), [(True, 2), (False, 2), (True, 0)])


def make_pooler(aligned=True, ratio=2, trained=True):
    keys = {"roi_size": 3, "fpn_channels": 8, "head_channels": 16, "roi_aligned": aligned, "roi_sampling_ratio": ratio}
    pooler = DeformablePooler(ModelConfig(**keys), STRIDES)
    if trained:
        torch.nn.init.normal_(pooler.predictor.weight, std=3)
    return pooler.double()


def pyramid_and_boxes():
    """Boxes for every level, one smaller than a pixel of its map, and an empty slot."""
    maps = [torch.randn(2, 8, 640 // stride, 640 // stride).double() for stride in STRIDES]
    boxes = random_boxes(2, 6, extent=400).double()
    boxes[0, :5] = torch.tensor([30.3, 20.1, 30.3, 20.1]) + torch.tensor([[0, 0, s, s] for s in (2, 60, 150, 300, 500)])
    return maps, boxes, torch.arange(12).view(2, 6) != 11


@SAMPLINGS
def test_it_starts_as_roi_align(aligned, ratio):
    inputs = pyramid_and_boxes()
    expected = Pooler(STRIDES, 3, ratio, aligned)(*inputs)
    assert_close(make_pooler(aligned, ratio, trained=False)(*inputs), expected, torch.float64)


@DEVICES
def test_results_and_gradients_match_the_definition(device):
    pooler, (maps, boxes, valid) = make_pooler(), pyramid_and_boxes()
    rois, levels = pooler.assign_levels(boxes, valid)
    assert set(levels.tolist()) == {0, 1, 2, 3}

    def oracle(*maps):
        rigid = Pooler(STRIDES, 3, 2, True)(list(maps), boxes, valid).permute(0, 2, 3, 1).flatten(1)
        predicted = pooler.predictor(pooler.fc2(pooler.fc1(rigid).relu()).relu()).view(-1, 3, 3, 3)
        assert predicted[:, :2].abs().mean() > 0.3
        offset, mask = predicted[:, :2], 2 * predicted[:, 2:].sigmoid()
        pooled = [
            by_definition(maps[level], rois[[k]], offset[[k]], mask[[k]], 1 / STRIDES[level], 2, 0.1, "mmcv")
            for k, level in enumerate(levels)
        ]
        return torch.cat(pooled) * valid.view(-1, 1, 1, 1)

    expected = with_gradients(oracle, *maps)
    pooler, slots = pooler.to(device), (boxes.to(device), valid.to(device))
    found = with_gradients(lambda *maps: pooler(list(maps), *slots), *(x.to(device) for x in maps))
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, torch.float64)


@SAMPLINGS
def test_the_form_that_is_exported_equals_the_op(aligned, ratio, monkeypatch):
    pooler, inputs = make_pooler(aligned, ratio), pyramid_and_boxes()
    expected = pooler(*inputs)
    monkeypatch.setattr(poolers, "is_exporting", lambda: True)
    monkeypatch.delattr(poolers, "pyramid_deform_roi_pool")
    assert_close(pooler(*inputs), expected, torch.float64)


@DEVICES
@HALVES
def test_the_model_trains_it_under_autocast(device, half, images, targets):
    model = detector.build("tiny", ["a", "b"], roi_pooling="deformable", stem_channels=4, roi_samples=32).to(device)
    torch.nn.init.normal_(model.pooler.predictor.weight, std=0.1)
    dtypes = []
    model.pooler.register_forward_hook(lambda _, inputs, pooled: dtypes.append((inputs[1].dtype, pooled.dtype)))
    with torch.autocast(device, half):
        losses = model(images, targets)
    (256 * sum(losses.values())).backward()
    assert dtypes == [(torch.float32, half)]
    assert all(one.grad.isfinite().all() and one.grad.any() for one in model.pooler.parameters())


def test_weights_that_were_trained_with_roi_align_detect_the_same_and_are_stored_with_it(trained, images, tmp_path):
    plain = detector.load(trained, score_threshold=0)
    keys = {"roi_pooling": "deformable", "score_threshold": 0, **SMALL}
    model = detector.build("tiny", plain.classes, trained, **keys).eval()
    assert isinstance(model.pooler, DeformablePooler) and not isinstance(plain.pooler, DeformablePooler)
    torch.testing.assert_close(model(images), plain(images), rtol=0, atol=1e-3)
    torch.nn.init.normal_(model.pooler.predictor.weight)
    path = detector.save(model, tmp_path / "deformable.pt")
    for again in (detector.load(path), detector.build("tiny", plain.classes, path, **keys)):
        torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
