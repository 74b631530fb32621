"""Each saving in the step gives what its plain form gives."""

import pytest
import torch
from torch.nn import functional

import detector
from detector.config.model import ModelConfig
from detector.model.backbones.resnet import ResNet
from detector.model.layers.norms import FrozenBatchNorm, MaskedBatchNorm
from detector.model.sampling import sample
from detector.ops.reference import BACKGROUND, IGNORED


def gradients(outputs, inputs):
    generator = torch.Generator().manual_seed(0)
    return torch.autograd.grad(outputs, inputs, [torch.randn(x.shape, generator=generator).to(x) for x in outputs])


@pytest.mark.parametrize("affine", [False, True])
def test_folded_batch_norm_gives_the_plain_gradients(monkeypatch, affine):
    config = ModelConfig("resnet50", stem_channels=2, dcn_stages=(4,), norm="frozen_bn", train_norm_affine=affine)
    backbone, pixels = ResNet(config).double(), torch.randn(2, 3, 64, 96, dtype=torch.float64)
    for name, tensor in backbone.state_dict().items():
        if tensor.dim() == 1 or "offset" in name:
            tensor.uniform_(*((0.5, 1) if tensor.dim() == 1 and name.endswith(("weight", "var")) else (-0.1, 0.1)))
    parameters = [parameter for parameter in backbone.parameters() if parameter.requires_grad]
    folded = backbone(pixels)

    def plain(norm, x):
        mean, variance, weight, bias = (
            y.view(-1, 1, 1) for y in (norm.running_mean, norm.running_var, norm.weight, norm.bias)
        )
        return (x - mean) / (variance + norm.eps).sqrt() * weight + bias

    monkeypatch.setattr("detector.model.backbones.resnet.fold_layers", lambda pairs, dtype: {})
    unfolded = backbone(pixels)
    monkeypatch.setattr(FrozenBatchNorm, "forward", plain)
    expected = backbone(pixels)
    torch.testing.assert_close([folded, unfolded], [expected] * 2, rtol=1e-9, atol=1e-9)
    torch.testing.assert_close(gradients(folded, parameters), gradients(expected, parameters), rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("version", [1, 2])
def test_sparse_rpn_gives_the_dense_gradients(version):
    model = detector.build("tiny", ["a"], version=version).double()
    for parameter in model.rpn.parameters():
        parameter.data.normal_(std=0.1)  # biases too, which must not leak into the padding
    sizes = (16, 24), (8, 12), (4, 6), (2, 3), (1, 2)
    levels = [torch.randn(2, 32, *size, dtype=torch.float64, requires_grad=True) for size in sizes]
    anchors = model.rpn.anchors(levels, 64, 96, torch.float64)
    index = torch.stack([torch.randperm(len(anchors.boxes)) for _ in range(2)])[:, :1200]  # borders and all levels
    dense = torch.cat(model.rpn(levels), 1)
    expected = dense.gather(1, index[..., None].expand(-1, -1, 5))
    found = model.rpn.predict_at(levels, anchors, index)
    inputs = [*levels, *model.rpn.parameters()]
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-12)
    torch.testing.assert_close(gradients([found], inputs), gradients([expected], inputs), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("dtype, tolerance", [(torch.float64, 1e-10), (torch.float16, 4e-3)])
def test_padded_rois_stay_out_of_the_statistics(dtype, tolerance):
    wide = torch.promote_types(dtype, torch.float32)
    ours, plain = MaskedBatchNorm(4, 1e-5, True).to(wide), torch.nn.BatchNorm2d(4).to(wide)
    valid = torch.tensor([True, False, True, True, False])
    pooled = (torch.randn(5, 4, 7, 7) + 2).where(valid[:, None, None, None], 100).to(dtype).requires_grad_()
    found, expected = ours(pooled, valid)[valid], plain(pooled[valid])
    results = [
        [output, *gradients([output], [pooled, norm.weight, norm.bias]), norm.running_mean, norm.running_var]
        for output, norm in ((found, ours), (expected, plain))
    ]
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "positives, negatives, drawn",
    [(100, 500, (16, 48)), (5, 500, (5, 59)), (0, 500, (0, 64)), (100, 10, (16, 10)), (3, 4, (3, 4)), (0, 0, (0, 0))],
)
def test_sampler_keeps_the_quotas(positives, negatives, drawn):
    matches = torch.cat([torch.arange(positives), torch.tensor([BACKGROUND] * negatives + [IGNORED] * 30)]).long()
    matches = torch.stack([matches[torch.randperm(len(matches))] for _ in range(3)])
    samples = sample(matches, 64, 0.25)
    assert samples.total == max(1, 3 * sum(drawn))
    for row, index, gt_index, positive, valid in zip(matches, *samples[:4]):
        assert len(index[valid].unique()) == valid.sum() == sum(drawn)
        assert positive.sum() == drawn[0] and torch.equal(row[index[positive]], gt_index[positive])
        assert (row[index[valid & ~positive]] == BACKGROUND).all()


def test_sampler_draws_evenly():
    matches = torch.tensor([0] * 8 + [BACKGROUND] * 24).expand(4000, -1)
    shares = functional.one_hot(sample(matches, 8, 0.25).index).sum(1).double().mean(0)
    assert ((shares - 0.25).abs() < 0.03).all()


def test_anchors_are_made_once_for_each_shape_and_never_dropped():
    grid = detector.build("tiny", ["a"]).rpn.anchors

    def anchors(height):
        return grid([torch.empty(1, 1, -(-height // 2**i), 2) for i in range(2, 7)], height, 64, torch.float32)

    first = anchors(64)
    later = [anchors(32 * number) for number in range(3, 30)]
    assert anchors(64) is first and anchors(32 * 29) is not later[-1]
    torch.testing.assert_close(anchors(32 * 29), later[-1])


@torch.no_grad()
def test_a_shared_regressor_starts_from_the_classes_own_and_back(tmp_path):
    own = detector.build("tiny", ["a", "b"])
    shared = detector.build("tiny", ["c", "a", "d"], detector.save(own, tmp_path / "own.pt"), shared_regressor=True)
    weight = shared.roi_heads.stages[0].regressor.weight
    torch.testing.assert_close(weight, sum(own.roi_heads.stages[0].regressor.weight.chunk(2)) / 2)
    logits, deltas = shared.roi_heads.stages[0](torch.randn(2, 32, 7, 7), torch.ones(1, 2, dtype=torch.bool))
    assert logits.shape == (1, 2, 4) and deltas.shape == (1, 2, 3, 4) and deltas.std(2).max() < 1e-7
    back = detector.build("tiny", ["a", "c"], detector.save(shared, tmp_path / "shared.pt"), shared_regressor=False)
    assert torch.equal(back.roi_heads.stages[0].regressor.weight, weight.repeat(2, 1))
