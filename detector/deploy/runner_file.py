"""run_model.py: the package `portable`, as it is, in the one file that users copy beside their model."""

import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import tifffile

from detector import __version__, portable
from detector.deploy.comparison import Mismatch
from detector.portable.runner import Detector

_HEAD = f'''"""Run a detector that was exported to ONNX. From amp-detector {__version__}, under the MIT licence.

It needs Python 3.10 or later, and: pip install numpy pillow onnxruntime
Images with deep colour, floats, more bands or several pages also need: pip install tifffile imagecodecs

    python run_model.py photo.jpg photos/       # uses model.onnx beside this file, and prints JSON

    from run_model import Detector
    found = Detector("model.onnx")("photo.jpg")  # boxes, scores, labels, and any masks, keypoints, rotated_boxes

This file holds a package. To read it, start at its module "runner".
"""

import sys
from importlib import import_module
from importlib.abc import InspectLoader
from importlib.util import spec_from_loader
from pathlib import Path

PACKAGE = __name__ + "_portable"
SOURCES = {{}}
'''
_TAIL = '''

class SourcesImporter(InspectLoader):
    """Lets Python import the modules above."""

    def find_spec(self, name, path=None, target=None):
        is_here = name.partition(".")[0] == PACKAGE and self.get_source(name) is not None
        return spec_from_loader(name, self, is_package=self.is_package(name)) if is_here else None

    def is_package(self, name):
        return f"{name}.__init__".partition(".")[2] in SOURCES

    def get_source(self, name):
        return SOURCES.get((name + ".__init__" * self.is_package(name)).partition(".")[2])

    def get_code(self, name):
        return compile(self.get_source(name), f"{__file__}/{name}.py", "exec")


sys.meta_path.append(SourcesImporter())
Detector = import_module(PACKAGE + ".runner").Detector
UserError = import_module(PACKAGE + ".user_error").UserError

if __name__ == "__main__":
    sys.exit(import_module(PACKAGE + ".command_line").main(model=Path(__file__).with_name("model.onnx")))
'''


def runner_source() -> str:
    """Return the text of run_model.py."""
    folder = Path(portable.__file__).parent
    modules = {".".join(path.relative_to(folder).with_suffix("").parts): path for path in sorted(folder.rglob("*.py"))}
    sources = (f"\nSOURCES[{name!r}] = r'''{path.read_text(encoding='utf-8')}'''\n" for name, path in modules.items())
    return "".join([_HEAD, *sources, _TAIL])


def run_shipped(model: Path) -> None:
    """Run run_model.py on this ONNX file as a user would. Raise unless it finds what the package itself does."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the picture, which shows nothing
        script, picture = Path(folder, "run_model.py"), Path(folder, "blocks.tif")
        script.write_text(runner_source(), encoding="utf-8")
        detector = Detector(model, 1, "cpu")
        blocks = np.random.default_rng(0).integers(0, 256, (detector.config.channels or 3, 6, 8), np.uint8)
        tifffile.imwrite(picture, blocks.repeat(30, 1).repeat(30, 2), photometric="minisblack")
        command = [sys.executable, str(script), str(model), str(picture), "--provider=cpu", "--threads=1"]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        expected = detector.detect(picture).boxes
    if result.returncode:
        raise Mismatch(f"run_model.py cannot run it ({result.stderr.strip().splitlines()[-1:]})")
    found = np.reshape(json.loads(result.stdout)["boxes"], (-1, 4))
    if found.shape != expected.shape or not (np.abs(found - expected) < 0.01).all():
        raise Mismatch("run_model.py finds other boxes in it")
