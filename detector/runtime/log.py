"""The one logger that everything reports through. Of several ranks, only the first speaks unasked."""

import logging
import os
import sys

from tqdm import tqdm

log = logging.getLogger("detector")
ANY_RANK = {"any_rank": True}  # as `extra`, for what only one rank knows


class _Screen(logging.Handler):
    """Prints above any progress bar, unless the program has set up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if log.propagate and logging.getLogger().handlers:
            return
        stream = sys.stdout if record.levelno < logging.WARNING else sys.stderr
        try:
            tqdm.write(record.getMessage(), stream)
            stream.flush()
        except OSError:  # Ctrl-C also ends a `tee` that reads this, and the run has yet to save
            _discard_output()


def _discard_output() -> None:
    """From now on stdout goes nowhere, and stderr too if it is the same pipe or file."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2) if os.path.sameopenfile(1, 2) else (1,):
        os.dup2(nowhere, stream)
    os.close(nowhere)


log.addHandler(_Screen())
log.addFilter(lambda record: os.environ.get("RANK", "0") == "0" or hasattr(record, "any_rank"))
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
