"""The commands. torch is imported only once the arguments are known to be right."""

import argparse
import logging
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

import detector
from detector.cli.help import COMMANDS, command_parser, options_parser
from detector.cli.overrides import Composer
from detector.cli.signals import stop_on_signals
from detector.cli.spinning import stop_spinning_on_shared_cores
from detector.config.keys import from_dict, overlay, to_dict
from detector.config.presets import default_recipe
from detector.config.training import RunConfig
from detector.errors import Interrupted, TrainingFailed, UserError
from detector.runtime.log import log
from detector.runtime.paths import output_folder


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit status: 2 for a mistake in what was given, 1 for a run that failed, 128 + N after signal N."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    command = command_parser().parse_args(arguments[:1] or ["--help"]).command
    options = options_parser(command).parse_intermixed_args(arguments[1:])
    _set_up_output()
    stop_spinning_on_shared_cores()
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


def _set_up_output() -> None:
    log.propagate = False  # straight to the screen, whatever a library has done to the root logger
    warnings.formatwarning = lambda message, *_: f"Warning: {message}\n"
    logging.getLogger("matplotlib").setLevel(logging.ERROR)  # it reports on its own cache, and does without one
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # class and file names may not fit the terminal's encoding
            stream.reconfigure(errors="backslashreplace")


def _fail(message: str, status: int) -> None:
    if status == 2 or os.environ.get("RANK", "0") == "0":  # a mistake may concern one node alone
        print(message, file=sys.stderr)
    sys.exit(status)


def _run_jobs(command: str, options: argparse.Namespace) -> None:
    schema = COMMANDS[command].schema
    composer = Composer(schema, command, options.config_dir, options.config_name)
    jobs = composer.jobs(options.overrides, options.multirun)
    names_experiment = any(re.match(r"[+~]*experiment\b", override) for override in options.overrides)
    takes_default = schema is RunConfig and not (names_experiment or options.config_name or options.config_dir)
    recipes = [default_recipe(chosen) if takes_default else {} for chosen, _ in jobs]
    # All of a sweep is checked before its first job.
    configs: list[Any] = [from_dict(schema, overlay(recipe, chosen)) for recipe, (chosen, _) in zip(recipes, jobs)]
    if options.cfg:
        print(yaml.safe_dump_all(map(to_dict, configs), sort_keys=False, allow_unicode=True), end="")
        return

    from detector.runtime import ranks

    with ranks.joined():
        sweep = options.multirun and command != "doctor"
        default_parent = ranks.on_first(lambda: output_folder(None)) if sweep and not configs[0].output else None
        for number, (recipe, (chosen, swept)) in enumerate(zip(recipes, jobs)):
            if sweep:
                name = re.sub(r"[^\w=.-]+", "_", "-".join([str(number), *swept]))[:100]
                chosen = {**chosen, "output": str(Path(chosen.get("output") or default_parent or "", name))}
                log.info(f"Job {number + 1} of {len(jobs)}: {' '.join(swept)}")
            _run(command, from_dict(schema, overlay(recipe, chosen)), chosen, recipe)


def _run(command: str, config: Any, chosen: dict[str, Any], recipe: dict[str, Any]) -> None:
    """`chosen` holds only the keys that were set, which go over a run's or a checkpoint's own."""
    if command == "train":
        from detector.training.run import train

        with stop_on_signals() as stop:
            train(chosen, stop, recipe)
    elif command == "eval":
        detector.evaluate(**chosen)
    elif command == "export":
        detector.export(**chosen)
    elif command == "predict":
        from detector.inference.prediction import predict_files

        with stop_on_signals():
            predict_files(config, chosen.get("model", {}))
    elif command == "check-data":
        from detector.reports.data_check import check_data

        print(check_data(config))
    else:
        from detector.ops.doctor import run_doctor
        from detector.runtime.devices import select_device

        if not run_doctor(select_device(config.device)):
            sys.exit(1)
