"""`make gpu`. The notebook's test runs its whole short form on the CPU; these tests make its checks fail."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
import zipfile

import pytest
import torch
import yaml

from detector.runtime.replay import Replayer
from scripts.gpu import environment, main_job, stages
from scripts.gpu.__main__ import run
from scripts.gpu.commands import Commands, Failed, Skipped
from scripts.gpu.options import PARTS, STAGE_NAMES, parse_options
from scripts.gpu.stage import Stage, path_key, refuse_fallbacks


@pytest.fixture
def make_stage(tmp_path):
    def make(*arguments, seconds=300, **variables):
        options = parse_options(arguments)
        variables = environment.variables(tmp_path / "site", options.device) | variables
        return Stage(options, Commands(tmp_path / "stage.log", variables, time.monotonic() + seconds), tmp_path)

    return make


def python(code):
    return lambda stage: stage.commands.run(sys.executable, "-c", code).strip()


def test_a_failure_a_hang_and_a_crash_do_not_stop_what_follows(tmp_path, monkeypatch):
    monkeypatch.setattr("scripts.gpu.__main__._describe_machine", lambda commands: "a card")
    monkeypatch.setattr(environment, "WHEELS", tmp_path / "no wheels")
    checks = {
        "doctor": {"fails": python("raise SystemExit('Error: a | b')"), "next": python("print('Warning: slow')")},
        "train": {"hangs": python("import time; time.sleep(600)"), "late": python("pass")},
        "benchmarks": {"crashes": lambda stage: (stage.scratch / "absent").read_text()},
        "tests": {"works": python("print('fine')")},
    }
    report = run(parse_options(["--minutes", "0.05", "--output", str(tmp_path / "out")]), checks, tmp_path)

    assert [result.outcome for result in report.results] == ["FAILED", "passed", *["FAILED"] * 3, "passed"]
    assert [result.finding.partition(":")[0] for result in report.results[2:4]] == ["stopped", "not started"]
    text = report.path.read_text()
    assert text.startswith("# make gpu: 2 passed, 4 failed, 0 skipped\n\n- a card\n")
    assert r"exit status 1, not 0: Error: a \| b |" in text and "- doctor.log: Warning: slow" in text
    assert (tmp_path / "out/tests.log").read_text().endswith("fine\n")


def test_the_parts_hold_every_stage_once():
    assert sorted(name for part in PARTS.values() for name in part) == sorted(STAGE_NAMES) == sorted(stages.STAGES)


def test_a_part_runs_its_stages_side_by_side_and_ctrl_c_stops_them_all(tmp_path, monkeypatch):
    monkeypatch.setattr("scripts.gpu.__main__._describe_machine", lambda commands: "a card")
    monkeypatch.setattr(environment, "WHEELS", tmp_path / "no wheels")
    all_begun = threading.Barrier(len(PARTS[1]), timeout=30)

    def meet(stage):
        return str(all_begun.wait())

    def hang(stage):
        if all_begun.wait() == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return stage.commands.run("sleep", "600")

    options = parse_options(["--part=1", f"--data={tmp_path}", f"--output={tmp_path}", "--minutes=1"])
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            run(options, {name: {"meet": meet, "hang": hang} for name in PARTS[1]}, tmp_path)
    finally:
        signal.signal(signal.SIGINT, before)
    assert (tmp_path / "report.md").read_text().startswith(f"# make gpu: Unfinished: {len(PARTS[1])} passed, 0 failed")


def test_make_runs_every_stage_of_a_broken_install_and_fails(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('a broken PyTorch')")
    output = tmp_path / "Ann's report"
    command = ["make", "gpu", f"PYTHON={sys.executable}", "DEVICE=cpu", "STAGES=3,doctor", f"OUTPUT={output}"]
    variables = os.environ | {"PYTHONPATH": str(tmp_path), "MAKEFLAGS": ""}
    assert subprocess.run(command, cwd=environment.ROOT, env=variables, capture_output=True).returncode != 0
    rows = [line for line in (output / "report.md").read_text().splitlines() if "| FAILED |" in line]
    assert [row.split(" | ")[1] for row in rows] == ["kernels", "ops", "step"]
    assert all("a broken PyTorch" in row for row in rows)


def test_the_time_limit_also_stops_a_commands_workers(make_stage, tmp_path):
    marker = tmp_path / "survived"
    with pytest.raises(Failed, match="out of time"):
        make_stage(seconds=0.2).commands.run("sh", "-c", f"(sleep 1; touch '{marker}') & wait")
    time.sleep(1.2)
    assert not marker.exists()


@pytest.mark.slow
@pytest.mark.parametrize("check", [stages.doctor, main_job.interrupt])
def test_a_fallback_fails_although_its_results_are_right(check, make_stage, tmp_path, monkeypatch):
    monkeypatch.setattr(main_job, "STEPS_BEFORE_INTERRUPT", 1)
    stage = make_stage("--device=cpu", CXX=str(tmp_path / "no-compiler"), DETECTOR_CACHE=str(tmp_path / "cache"))
    with pytest.raises(Failed, match="a fallback ran"):
        check(stage)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "option", "model"),
    [
        (main_job.real_data, "weights", "timm/resnet18.a1_in1k"),
        (main_job.dinov2, "weights-vit", "timm/vit_small_patch14_dinov2.lvd142m"),
    ],
)
def test_a_real_set_is_trained_on_and_held_to_its_ap(make_stage, shapes, hub_weights, check, option, model):
    data = [f"--data={shapes / 'train.json'}", f"--val={shapes / 'val.json'}", f"--images={shapes}"]
    with pytest.raises(Failed, match=r"\(at least 0.9\) after 2 steps in fp16"):
        check(make_stage("--device=cpu", "--short", *data, f"--{option}={hub_weights(model)}", "--min-ap=0.9"))


@pytest.mark.parametrize("change", [{"AP": 0.52}, {"AP": float("nan")}, {"precision": "fp32"}, {"replayed_steps": 0}])
def test_a_run_must_reach_its_ap_in_fp16_and_replay(change, tmp_path):
    metrics = {"AP": 0.53, "step": 9, "precision": "fp16", "images_per_second": 2.0}
    metrics |= {"skipped_steps": 1, "replayed_steps": 6, "peak_memory_mib": 4096.0, "seconds": {"steps": 7, "data": 2}}
    (tmp_path / "metrics.json").write_text(json.dumps(metrics))
    finding = main_job.judge_run(tmp_path, 0.53, "cuda")
    assert finding.startswith("AP 0.530") and finding.endswith("4,096 MiB; steps 7 s, data 2 s")
    (tmp_path / "metrics.json").write_text(json.dumps(metrics | change))
    with pytest.raises(Failed):
        main_job.judge_run(tmp_path, 0.53, "cuda")


@pytest.mark.parametrize("fall_back", [lambda replayer: replayer._give_up("a reason"), Replayer._warn_of_shapes])
def test_giving_up_graphs_counts_as_a_fallback(fall_back, monkeypatch):
    warnings = []
    monkeypatch.setattr("detector.runtime.replay.log.warning", lambda message, **_: warnings.append(message))
    fall_back(Replayer(None, torch.device("cpu")))
    with pytest.raises(Failed, match=r"a fallback ran: .*without CUDA graphs"):
        refuse_fallbacks(warnings[0])


def test_an_image_agrees_only_if_its_best_box_has_the_same_class_and_place():
    def row(image, label=1, left=10.0, score=0.9):
        return {"image_id": image, "category_id": label, "bbox": [left, 5, 20, 20], "score": score}

    evaluated = [row(image) for image in range(5)]
    predicted = [row(0, left=10.5), row(0, left=50, score=0.1), row(1, label=2), row(2, left=12)]
    assert main_job.count_agreeing_images([*predicted, row(3, left=float("nan"))], evaluated) == 1


def test_checks_that_need_the_demo_are_skipped_without_it(make_stage):
    for check in (main_job.resume, main_job.evaluate, main_job.predict, main_job.export_safetensors):
        with pytest.raises(Skipped, match="left no demo/"):
            check(make_stage())


def test_the_sanitizers_errors_fail_its_check(make_stage, tmp_path, monkeypatch):
    stand_in = tmp_path / "bin/compute-sanitizer"
    stand_in.parent.mkdir()
    stand_in.write_text(
        '#!/bin/sh\necho "pool off: $PYTORCH_NO_CUDA_MEMORY_CACHING"\n'
        'echo "========= ERROR SUMMARY: $ERRORS errors"\n[ "$ERRORS" = 0 ] || exit "$4"\n'
    )
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", str(stand_in.parent))
    assert stages.sanitizer("memcheck", make_stage(ERRORS="0")) == "ERROR SUMMARY: 0 errors"
    assert "-m detector doctor device=cuda\npool off: 1" in (tmp_path / "stage.log").read_text()
    with pytest.raises(Failed, match="3 errors"):
        stages.sanitizer("memcheck", make_stage(ERRORS="3"))


@pytest.mark.parametrize(
    ("body", "outcome"),
    [("pass", None), ("pytest.skip('no GPU')", "all 1 tests were skipped"), ("assert 0", "1 failed")],
)
def test_on_a_gpu_the_tests_must_run_and_pass(body, outcome, make_stage, tmp_path):
    (tmp_path / "test_one.py").write_text(f"import pytest\n@pytest.mark.gpu\ndef test_one(): {body}")
    stage = make_stage(PYTEST_ADDOPTS=str(tmp_path / "test_one.py"), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    if outcome:
        with pytest.raises(Failed, match=outcome):
            stages.gpu_tests(stage)
    else:
        assert stages.gpu_tests(stage) == "1 passed, 0 skipped"


def test_only_the_wheels_of_missing_packages_are_unpacked(tmp_path):
    for name in ("PyYAML", "hydra_core", "not_installed"):
        with zipfile.ZipFile(tmp_path / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
    assert environment.unpack_missing(tmp_path, tmp_path / "site") == ["not_installed"]
    assert [path.name for path in (tmp_path / "site").iterdir()] == ["not_installed.py"]


def test_a_path_with_hydras_signs_reaches_the_command_whole(run, tmp_path):
    path = tmp_path / "Ann's [a=1, b]"
    assert yaml.safe_load(run("train", path_key("output", path), "--cfg"))["output"] == str(path)


@pytest.mark.parametrize(
    "mistake",
    ["--stages=9", "--stages=,", "--data=absent", "--min-ap=0.5", "--device=gpu", "--part=1", "--stages=quick"],
)
def test_a_mistake_in_the_options_stops_at_once(mistake):
    with pytest.raises(SystemExit, match="2"):
        parse_options([mistake])
