"""Choosing a device and a precision. The cards and drivers here are mocks."""

import pytest
import torch

import detector
from detector import UserError
from detector.config.training import RunConfig
from detector.model.faster_rcnn import FasterRCNN
from detector.runtime import devices, ranks
from detector.runtime.devices import autocast, scoring_precision, select_device
from detector.training.objective import make_objective

CUDA_13 = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"
CUDA_12_6 = "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"
GPU = torch.device("cuda", 0)
MATMUL, CUDNN = torch.backends.cuda.matmul, torch.backends.cudnn


@pytest.fixture
def machine(monkeypatch):
    def fit(gpus=1, card=(7, 5), built_for=CUDA_13, no_driver="Found no NVIDIA driver on your system."):
        def init():
            raise RuntimeError(no_driver)

        answers = {
            "init": init,
            "is_available": lambda: gpus > 0,
            "is_initialized": lambda: False,
            "device_count": lambda: gpus,
            "set_device": lambda index: None,
            "get_device_name": lambda device: "Tesla",
            "get_device_capability": lambda device: card,
            "get_arch_list": built_for.split,
            "is_bf16_supported": lambda including_emulation=True: including_emulation or card >= (8, 0),
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer)
        monkeypatch.setattr(torch.version, "cuda", "13.0")

    return fit


@pytest.mark.parametrize(
    "gpus, local_ranks, keys, message",
    [
        (0, 1, "device=cuda", "Set device=cpu"),
        (0, 1, "device=gpu", "device must be auto, cpu, cuda or cuda:N"),
        (1, 1, "device=cuda:1", "there is no GPU 1"),
        (1, 2, "device=auto", "there is no GPU 1"),
        (2, 2, "device=cuda:0", "all ranks on one GPU"),
        (1, 1, "device=auto precision=bf16", "the Tesla only emulates it. Set precision=fp16"),
        (1, 1, "device=auto precision=tf32", "the Tesla does not have it. Set precision=fp32"),
    ],
)
def test_a_wrong_device_is_refused_at_the_start(
    run, quick, machine, tmp_path, monkeypatch, gpus, local_ranks, keys, message
):
    machine(gpus)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local_ranks))
    monkeypatch.setenv("LOCAL_RANK", str(local_ranks - 1))
    assert message in run(*quick, *keys.split(), status=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "card, built_for, advice",
    [
        ((7, 0), CUDA_13 + " compute_120", "cu126"),  # V100
        ((6, 0), CUDA_13, "cu126"),  # P100
        ((12, 0), CUDA_12_6, "cu130"),
        ((10, 0), "sm_90a compute_90a", "cu130"),
        ((10, 3), "sm_100a", "cu130"),
        ((8, 0), "sm_86", "cu126"),
        ((3, 7), CUDA_12_6, "newer card"),
        ((8, 9), CUDA_13, None),
        ((6, 1), CUDA_12_6, None),
        ((12, 0), CUDA_12_6 + " compute_90", None),
        ((9, 0), "sm_90a", None),
        ((10, 3), "sm_100f", None),
    ],
)
def test_a_card_that_pytorch_lacks_gets_the_wheel_to_install(machine, card, built_for, advice):
    machine(card=card, built_for=built_for)
    if advice is None:
        assert select_device("auto") == GPU
    else:
        with pytest.raises(UserError, match=rf"(?s)no code for the Tesla, which is sm_{card[0]}{card[1]}.*{advice}"):
            select_device("auto")


@pytest.mark.parametrize("name", ["auto", "cuda"])
@pytest.mark.parametrize("found, shown", [(12080, "12.8"), (11040, "11.4")])
def test_an_old_driver_is_named_and_nothing_falls_back_to_the_cpu(machine, name, found, shown):
    machine(gpus=0, no_driver=f"The NVIDIA driver on your system is too old (found version {found}). Please update")
    with pytest.raises(UserError, match=rf"runs CUDA {shown}, .* needs 13.0.\nInstall NVIDIA's driver 580") as error:
        select_device(name)
    assert ("cu126" in str(error.value)) == (found >= 12000)
    assert select_device("cpu").type == "cpu"


def test_without_a_driver_auto_is_the_cpu(machine):
    machine(gpus=0)
    assert select_device("auto").type == "cpu"


def test_a_stored_precision_that_the_card_lacks_scores_in_fp32(machine):
    stored = ["fp16", "bf16", "tf32"]
    machine(card=(7, 5))
    assert [scoring_precision(GPU, precision) for precision in stored] == ["fp16", "fp32", "fp32"]
    machine(card=(8, 0))
    assert [scoring_precision(GPU, precision) for precision in stored] == stored


def test_trained_batch_norm_is_not_compiled_on_several_gpus(monkeypatch):
    monkeypatch.setattr(ranks, "count", lambda: 2)
    with pytest.raises(UserError, match=r"model\.norm=bn cannot go with compile=true"):
        make_objective(detector.build("tiny", ["a"], norm="bn"), RunConfig(compile=True), GPU, uses_ddp=True)


def tf32_flags():
    """Every flag that a program can read. The older ones raise after it has set the newer."""
    flags = [setting.fp32_precision for setting in (MATMUL, CUDNN.conv, CUDNN.rnn)]
    for read in (lambda: MATMUL.allow_tf32, lambda: CUDNN.allow_tf32, torch.get_float32_matmul_precision):
        try:
            flags.append(read())
        except RuntimeError:
            flags.append(None)
    return flags


@pytest.fixture
def default_flags():
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.fp32_precision = MATMUL.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"
    CUDNN.allow_tf32 = True


@pytest.mark.parametrize(
    "choose",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(CUDNN, "allow_tf32", False),
        lambda: setattr(CUDNN.conv, "fp32_precision", "ieee"),
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    ],
)
def test_the_callers_tf32_flags_are_overruled_and_then_restored(default_flags, choose):
    choose()
    before = tf32_flags()
    for precision, inside in [("fp32", ["ieee"] * 3 + [False] * 2), ("tf32", ["tf32"] * 3 + [True] * 2)]:
        with pytest.raises(KeyboardInterrupt), autocast(torch.device("cpu"), precision):
            assert tf32_flags()[:5] == inside
            raise KeyboardInterrupt
        assert all(now == earlier for now, earlier in zip(tf32_flags(), before) if earlier is not None)


@pytest.mark.parametrize("precision, setting", [("fp32", "ieee"), pytest.param("tf32", "tf32", marks=pytest.mark.slow)])
def test_every_pass_of_every_command_runs_under_the_flags(run, quick, shapes, monkeypatch, precision, setting):
    pyramid, seen = FasterRCNN.pyramid, []

    def note(name):
        seen.append((name, MATMUL.fp32_precision, CUDNN.conv.fp32_precision))

    def watched(model, batch):
        levels = pyramid(model, batch)
        if not model.training:
            note("scoring")
        elif levels[0].requires_grad:
            note("forward")
            levels[0].register_hook(lambda _: note("backward"))
        return levels

    monkeypatch.setattr(FasterRCNN, "pyramid", watched)
    run(*quick, f"precision={precision}", "train.steps=1", "output=run")
    assert seen[:2] == [("forward", setting, setting), ("backward", setting, setting)]
    keys = ["checkpoint=run/best.pt", f"precision={precision}", "device=cpu", "data.workers=0"]
    for command in (["eval", f"data.val={shapes / 'val.json'}"], ["predict", f"source={shapes / 'val'}"]):
        seen.clear()
        run(*command, *keys)
        assert set(seen) == {("scoring", setting, setting)}


@pytest.mark.parametrize(("amx", "expected"), [(True, "bf16"), (False, "fp32")])
def test_precision_auto_is_chosen_once_and_a_resumed_run_keeps_it(run, quick, monkeypatch, amx, expected):
    monkeypatch.setattr(devices, "has_amx", lambda: amx)
    assert f"{expected} on cpu" in run(*quick, "precision=auto", "train.steps=1", "output=run")
    monkeypatch.setattr(devices, "has_amx", lambda: not amx)
    assert f"{expected} on cpu" in run(*quick, "precision=auto", "train.steps=2", "output=run", "resume=auto")
    assert devices.fastest_precision(torch.device("cuda")) == "fp16"


@pytest.mark.parametrize(("instructions", "expected"), [(True, "bf16"), (False, "fp32")])
def test_without_amx_only_pytorchs_layers_are_faster_in_bf16(monkeypatch, instructions, expected):
    monkeypatch.setattr(devices, "has_amx", lambda: False)
    monkeypatch.setattr(devices, "has_avx512_bf16", lambda: instructions)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    assert [devices.fastest_precision(torch.device("cpu"), timm) for timm in (False, True)] == ["fp32", expected]
