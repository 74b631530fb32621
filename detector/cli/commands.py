"""The command line. torch is imported only once the arguments are known to be right."""

import argparse
import logging
import os
import re
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from detector import __version__
from detector.cli.help import describe_keys
from detector.cli.overrides import Composer
from detector.cli.signals import stop_on_signals
from detector.config.export import ExportConfig
from detector.config.inference import EvalConfig, PredictConfig
from detector.config.keys import from_dict, to_dict
from detector.config.training import RunConfig
from detector.errors import Interrupted, TrainingFailed, UserError
from detector.runtime.log import log
from detector.runtime.paths import output_folder


@dataclass(frozen=True)
class DoctorConfig:
    device: str = "auto"  # auto, cpu, cuda or cuda:N


# Each command's keys, config groups, purpose and an example.
_COMMANDS: dict[str, tuple[type, str, str, str]] = {
    "train": (RunConfig, "experiment model data", "train a detector", "data.train=FILE_OR_FOLDER"),
    "eval": (EvalConfig, "data", "score a checkpoint or a results file", "checkpoint=best.pt data.val=FILE_OR_FOLDER"),
    "predict": (PredictConfig, "", "detect objects in images", "checkpoint=best.pt source=IMAGE_FOLDER_OR_GLOB"),
    "export": (ExportConfig, "", "write a checkpoint as safetensors or ONNX", "checkpoint=best.pt format=onnx"),
    "check-data": (RunConfig, "experiment model data", "read a data set and report on it", "data.train=FILE_OR_FOLDER"),
    "doctor": (DoctorConfig, "", "print versions and check every kernel against its reference", "device=cuda"),
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit status: 2 for a mistake in what was given, 1 for a run that failed, 128 + N after signal N."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    command = _command_parser().parse_args(arguments[:1] or ["--help"]).command
    options = _options_parser(command).parse_intermixed_args(arguments[1:])
    log.propagate = False  # straight to the screen, whatever a library has done to the root logger
    warnings.formatwarning = lambda message, *_: f"Warning: {message}\n"
    logging.getLogger("matplotlib").setLevel(logging.ERROR)  # it reports on its own cache, and does without one
    for stream in (sys.stdout, sys.stderr):  # class and file names may not fit the terminal's encoding
        getattr(stream, "reconfigure", lambda **_: None)(errors="backslashreplace")
    try:
        _run_jobs(command, options)
    except UserError as error:
        _fail(f"Error: {error}", 2)
    except TrainingFailed as error:
        _fail(str(error), 1)
    except Interrupted as error:
        _fail(str(error), 128 + error.signal)
    except KeyboardInterrupt:
        _fail("Interrupted.", 130)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python's last flush would fail too
        _fail("Stopped: a pipe was closed.", 141)
    except (RuntimeError, MemoryError) as error:
        if not (
            isinstance(error, MemoryError) or re.search("out.of.memory|allocate memory|bad_alloc", str(error), re.I)
        ):
            raise
        key = (
            "train.micro_batch (the batch stays the same), data.val_batch_size"
            if command == "train"
            else "data.val_batch_size"
        )
        _fail(f"Error: out of memory. Lower {key}, or model.min_size and model.max_size.\n{str(error)[:200]}", 2)


def _fail(message: str, status: int) -> None:
    if status == 2 or os.environ.get("RANK", "0") == "0":  # a mistake may concern one node alone
        print(message, file=sys.stderr)
    sys.exit(status)


def _run_jobs(command: str, options: argparse.Namespace) -> None:
    schema = _COMMANDS[command][0]
    composer = Composer(schema, command, options.config_dir, options.config_name)
    jobs = composer.jobs(options.overrides, options.multirun)
    configs: list[Any] = [from_dict(schema, chosen) for chosen, _ in jobs]  # all of a sweep, before its first job
    if options.cfg:
        print(yaml.safe_dump_all(map(to_dict, configs), sort_keys=False, allow_unicode=True), end="")
        return

    from detector.runtime import ranks

    with ranks.joined():
        sweep = options.multirun and command != "doctor"
        default_parent = ranks.on_first(lambda: output_folder(None)) if sweep and not jobs[0][0].get("output") else None
        for number, (chosen, swept) in enumerate(jobs):
            if sweep:
                name = re.sub(r"[^\w=.-]+", "_", "-".join([str(number), *swept]))[:100]
                chosen = {**chosen, "output": str(Path(chosen.get("output") or default_parent or "", name))}
                log.info(f"Job {number + 1} of {len(jobs)}: {' '.join(swept)}")
            _run(command, from_dict(schema, chosen), chosen)


def _run(command: str, config: Any, chosen: dict[str, Any]) -> None:
    if command == "train":
        from detector.training.run import train

        with stop_on_signals() as stop:
            train(chosen, stop)
    elif command == "eval":
        from detector.inference.evaluation import evaluate

        evaluate(config, chosen.get("model", {}))
    elif command == "predict":
        from detector.inference.prediction import predict

        predict(config, chosen.get("model", {}))
    elif command == "export":
        from detector.deploy.command import export

        export(config, chosen.get("model", {}))
    elif command == "check-data":
        from detector.reports.data_check import check_data

        print(check_data(config))
    else:
        from detector.ops.doctor import run_doctor
        from detector.runtime.devices import select_device

        if not run_doctor(select_device(config.device)):
            sys.exit(1)


def _command_parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:<11} {purpose}" for name, (_, _, purpose, _) in _COMMANDS.items())
    parser = argparse.ArgumentParser(
        "detector",
        usage="detector COMMAND [key=value ...]",
        description=f"Faster R-CNN / DCN in half precision.\n\ncommands:\n{listing}",
        epilog="detector COMMAND --help lists a command's keys. To try it: detector train experiment=demo",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=_COMMANDS, help=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=f"amp-detector {__version__}")
    return parser


def _options_parser(command: str) -> argparse.ArgumentParser:
    schema, groups, purpose, example = _COMMANDS[command]
    composer = Composer(schema, command, None, None)
    presets = "".join(f"  {group}={'|'.join(composer.choices(group))}\n" for group in groups.split())
    keys = describe_keys(schema, lambda key: True, schema is not RunConfig)
    parser = argparse.ArgumentParser(
        f"detector {command}",
        usage=f"detector {command} {example} [key=value ...]",
        description=f"{purpose[0].upper()}{purpose[1:]}.",
        epilog=(f"presets:\n{presets}\n" if presets else "") + f"keys, with their defaults:\n{keys}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("-m", "--multirun", action="store_true", help="one job for each value of key=a,b")
    parser.add_argument("-cd", "--config-dir", type=Path, metavar="DIR", help="a folder of your own configs")
    parser.add_argument(
        "-cn", "--config-name", metavar="NAME", help=f"the file to start from, instead of {command}.yaml"
    )
    parser.add_argument("-c", "--cfg", nargs="?", const="job", choices=["job"], help="print the config and stop")
    return parser
