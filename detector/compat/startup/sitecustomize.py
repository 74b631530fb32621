"""Python runs this at start-up in the processes that `python -m detector.compat` starts."""

import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

_FOLDER = Path(__file__).parent

sys.path.append(str(_FOLDER.parents[2]))  # the parent may have found the package in its working directory
with suppress(ImportError):  # a child may be another Python, with another package of this name
    import_module("detector.compat").install()
sys.path.pop()

# Hand over to the sitecustomize that this one hides. Python ignores the ImportError if there is none.
sys.path[:] = [folder for folder in sys.path if Path(folder) != _FOLDER]
del sys.modules[__name__]
import_module(__name__)
