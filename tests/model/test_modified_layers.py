"""A layer that is hooked, pruned, parametrized, wrapped or replaced takes effect in the losses and their gradients."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrize, prune

from detector.config.model import ModelConfig
from detector.model.backbones.resnet import ResNet
from detector.model.faster_rcnn import FasterRCNN
from detector.model.layers.conv_linear import Conv
from detector.model.proposals.rpn import RegionProposalNetwork

SMALL = {"fpn_channels": 8, "head_channels": 16, "min_size": 64, "max_size": 64, "norm": "frozen_bn"}
SMALL |= {"train_proposals": 30, "roi_samples": 8, "train_norm_affine": True, "version": 2, "head_norm": "frozen_bn"}
# One of each sort. Halving the weight and the bias of any of them halves its output.
LAYERS = [
    "backbone.conv1",
    "backbone.bn1",
    "backbone.layer2.0.conv1",
    "backbone.layer2.0.bn2",
    "backbone.layer2.0.downsample.0",
    "backbone.layer3.0.conv2",
    "backbone.layer3.0.conv2.conv_offset_mask",
    "fpn.lateral.1",
    "fpn.lateral_norm.1",
    "rpn.conv",
    "rpn.conv2",
    "rpn.predictor",
    "roi_heads.stages.0.convs.0",
    "roi_heads.stages.0.norms.0",
    "roi_heads.stages.0.fc1",
    "roi_heads.stages.0.classifier",
]


class Halve(nn.Module):
    def forward(self, input):
        return input / 2


def own_tensors(layer):
    return [name for name, _ in layer.named_parameters(recurse=False)]


def hooked(layer):
    layer.register_forward_hook(lambda module, inputs, output: output / 2)
    return layer


def pruned(layer):
    for name in own_tensors(layer):
        prune.identity(layer, name)
        getattr(layer, f"{name}_mask").fill_(0.5)  # only the pruning's hook brings this into the weight
    return layer


def parametrized(layer):
    for name in own_tensors(layer):
        parametrize.register_parametrization(layer, name, Halve())
    return layer


def wrapped(layer):
    return nn.Sequential(layer, Halve())


def patched(layer):
    forward = layer.forward
    layer.forward = lambda input: forward(input) / 2
    return layer


def make_model(**keys):
    torch.manual_seed(0)
    model = FasterRCNN(ModelConfig("resnet10", 4, (4,), **SMALL | keys), ["a", "b"]).double()
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or name.startswith("rpn") or "offset" in name:
            parameter.data.normal_(std=0.1)
    return model


@pytest.fixture
def step(images, targets):
    def losses_and_gradients(model, parameters=()):
        torch.manual_seed(1)
        losses = model(images, targets)
        total = sum(losses.values())
        return losses, torch.autograd.grad(total, list(parameters) or list(model.parameters()))

    return losses_and_gradients


@pytest.mark.parametrize("name", LAYERS)
def test_every_way_to_halve_a_layer_equals_halving_its_weights(step, name):
    model = make_model()
    halved = copy.deepcopy(model)
    own = list(halved.get_submodule(name).parameters(recurse=False))
    for parameter in own:
        parameter.data /= 2
    losses, gradients = step(halved)
    is_own = [any(parameter is one for one in own) for parameter in halved.parameters()]
    gradients = tuple(gradient / 2 if half else gradient for gradient, half in zip(gradients, is_own))
    assert abs(sum(losses.values()) - sum(step(model)[0].values())) > 1e-7

    for modify in (hooked, pruned, parametrized, wrapped, patched):
        modified = copy.deepcopy(model)
        parameters = list(modified.parameters())
        modified.set_submodule(name, modify(modified.get_submodule(name)))
        torch.testing.assert_close(step(modified, parameters), (losses, gradients), rtol=1e-8, atol=1e-10)


@pytest.mark.filterwarnings("ignore:Full backward hook is firing", "ignore:For backward hooks to be called")
@pytest.mark.parametrize("keys", [{"version": 1}, {"norm": "gn", "head_norm": "bn"}], ids=["v1", "v2"])
@pytest.mark.parametrize("kind", ["forward_pre_hook", "forward_hook", "full_backward_hook", "global"])
def test_every_module_calls_its_hooks_and_the_result_stays(step, keys, kind):
    model, called = make_model(**keys), set()
    expected = step(model)
    modules = {one for one in model.modules() if not isinstance(one, nn.ModuleList | nn.ModuleDict)}
    if kind == "full_backward_hook":  # PyTorch calls these only for tensors that are not inside a list
        modules -= {model, model.backbone, model.fpn, model.rpn, model.rpn.anchors, model.roi_heads}

    def note(module, *_):
        called.add(module)

    if kind == "global":
        hooks = [nn.modules.module.register_module_forward_hook(note)]
    else:
        hooks = [getattr(module, f"register_{kind}")(note) for module in modules]
    try:
        found = step(model)
    finally:
        for hook in hooks:
            hook.remove()
    assert called == modules
    torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize(
    "name", ["backbone.layer2.0.downsample", "backbone.layer2", "roi_heads.stages.0.norms.0", "roi_heads.stages.0"]
)
def test_a_module_under_a_wrapper_that_passes_attributes_on_gives_the_same(step, name):
    model = make_model(head_norm="bn", roi_samples=64)  # with empty slots, which the norm must still leave out
    expected = step(model)
    model.set_submodule(name, checkpoint_wrapper(model.get_submodule(name)))
    torch.testing.assert_close(step(model), expected, rtol=1e-8, atol=1e-10)


def test_the_rpn_runs_once_and_sparsely_only_while_it_is_unmodified(step, monkeypatch):
    model, calls, predict_at = make_model(), [], RegionProposalNetwork.predict_at
    monkeypatch.setattr(RegionProposalNetwork, "predict_at", lambda *args: calls.append("sparse") or predict_at(*args))
    expected = step(model)
    with model.rpn.register_forward_hook(lambda *_: calls.append("dense")):
        torch.testing.assert_close(step(model), expected)
    step(model)
    assert calls == ["sparse", "dense", "sparse"]
    model.rpn = checkpoint_wrapper(model.rpn)
    torch.testing.assert_close(step(model), expected)
    assert len(calls) == 3


@pytest.mark.parametrize("layer", [Conv(8, 8, 1), nn.Conv2d(8, 8, 5, padding=2)], ids=["ours", "torch"])
def test_the_rpn_trains_a_convolution_of_another_size(step, layer):
    model = make_model()
    model.rpn.conv = layer.double()
    assert step(model, [layer.weight])[1][0].any()


@torch.no_grad()
def test_hooks_on_the_stem_and_a_block_keep_each_layers_own_output():
    backbone, pixels, kept = ResNet(ModelConfig("resnet10", norm="frozen_bn")), torch.randn(1, 3, 32, 32), {}
    backbone.bn1.running_mean.normal_()
    expected, block = backbone(pixels), backbone.layer1[0]
    for layer in (backbone.bn1, block.conv1, block.bn2):
        layer.register_forward_hook(lambda module, inputs, output: kept.update({module: (inputs, output)}))
    torch.testing.assert_close(backbone(pixels), expected, rtol=1e-4, atol=1e-4)
    assert len(kept) == 3
    for layer, (inputs, output) in kept.items():
        torch.testing.assert_close(output, layer.forward(*inputs))


@torch.no_grad()
def test_a_convolution_with_a_bias_keeps_it_before_a_frozen_norm():
    block, features = make_model().backbone.layer1[0], torch.randn(1, 4, 8, 8, dtype=torch.float64)
    block.conv1 = Conv(4, 4, 3).double()
    by_layer = block.bn2(block.conv2(block.bn1(block.conv1(features)).relu())) + features
    torch.testing.assert_close(block(features), by_layer.relu())


def test_recomputing_repeats_a_users_dropout(step):
    results = []
    for recompute in (False, True):
        model = make_model(recompute=recompute)
        model.backbone.layer2.append(nn.Dropout(0.5))
        results.append(step(model))
    torch.testing.assert_close(*results)


def test_a_masked_norm_runs_without_a_mask():
    norm, pooled = make_model(head_norm="bn").roi_heads.stages[0].norms[0], torch.randn(3, 8, 7, 7, dtype=torch.float64)
    expected = nn.functional.batch_norm(pooled, None, None, norm.weight, norm.bias, training=True)
    torch.testing.assert_close(nn.Sequential(norm)(pooled), expected)
