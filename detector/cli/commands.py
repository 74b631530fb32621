"""The commands. torch is imported only once the arguments are known to be right."""

import argparse
import logging
import os
import re
import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from detector.cli.allocator import keep_freed_memory
from detector.cli.help import COMMANDS, command_parser, options_parser
from detector.cli.overrides import read_jobs
from detector.cli.signals import stop_on_signals
from detector.config.composer import Composer
from detector.config.layers import Resolved
from detector.errors import Interrupted, TrainingFailed, UserError
from detector.runtime.addresses import without_secrets
from detector.runtime.log import log
from detector.runtime.outputs import Outputs
from detector.training.timing import Stopwatch


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. It exits with 2 for a user's mistake, 1 for a failed run, and 128 + N after signal N."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    command = command_parser().parse_args([without_secrets(one) for one in arguments[:1]] or ["--help"]).command
    stopwatch = Stopwatch()  # a run's budget also pays for the imports
    parser = options_parser(command)
    options, unknown = parser.parse_known_intermixed_args(arguments[1:])
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(map(without_secrets, unknown))}")
    _set_up_output()
    keep_freed_memory()
    try:
        _run_jobs(command, options, stopwatch)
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


def _run_jobs(command: str, options: argparse.Namespace, stopwatch: Stopwatch) -> None:
    composer = Composer(COMMANDS[command].schema, options.config_dir, options.config_name)
    jobs = read_jobs(composer, options.overrides, options.multirun)  # all of a sweep is checked before its first job
    configs = [job.resolved for job in jobs]
    if options.cfg:
        from detector.cli.preview import config_as_yaml

        print("---\n".join(map(config_as_yaml, configs)), end="")
        return

    from detector.runtime import ranks

    with ranks.joined(), ExitStack() as cleanup:
        sweep = options.multirun and command != "doctor"
        needs_parent = sweep and not configs[0].config.output
        default_parent = None
        if needs_parent:
            default_parent = ranks.on_first(lambda: cleanup.enter_context(Outputs(None, "sweep", [])).folder)
        for number, (job, resolved) in enumerate(zip(jobs, configs)):
            if sweep:
                name = re.sub(r"[^\w=.-]+", "_", "-".join([str(number), *job.swept]))[:100]
                output = Path(resolved.config.output or default_parent or "", name)
                resolved = resolved.with_layers(user={**resolved.layers.user, "output": output})
                log.info(f"Job {number + 1} of {len(jobs)}: {' '.join(job.swept)}")
            _run(command, resolved, Stopwatch() if number else stopwatch)


def _run(command: str, resolved: Resolved[Any], stopwatch: Stopwatch) -> None:
    if command == "doctor":
        from detector.ops.check.doctor import run_doctor
        from detector.runtime.devices import select_device

        if not run_doctor(select_device(resolved.config.device)):
            sys.exit(1)
        return
    with stop_on_signals() as stop:  # so that a command unwinds, and leaves no half of a file
        if command == "train":
            from detector.training.run import train

            train(resolved.layers, stop, stopwatch=stopwatch)
        elif command == "eval":
            from detector.inference.evaluate import evaluate

            evaluate(resolved)
        elif command == "export":
            from detector.deploy.export import export_checkpoint

            export_checkpoint(resolved)
        elif command == "predict":
            from detector.inference.predict import predict_files

            predict_files(resolved, stop)
        else:
            from detector.reports.data_check import run_check
            from detector.training.resume import preview_config

            print(run_check(preview_config(resolved.layers))[1])
