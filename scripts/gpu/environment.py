"""The environment of the commands: this checkout, the carried wheels, and no downloads."""

import os
import sys
import zipfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / "wheels" / "{}.{}".format(*sys.version_info)


def unpack_missing(wheels: Path, site: Path) -> list[str]:
    """Unpack into `site` the wheels of packages that this Python lacks, and return their names."""
    unpacked = []
    for wheel in sorted(wheels.glob("*.whl")):
        name = wheel.name.partition("-")[0]
        if not any(metadata.distributions(name=name)):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
            unpacked.append(name)
    return unpacked


def variables(site: Path, device: str) -> dict[str, str]:
    paths = [str(ROOT), str(site), *filter(None, [os.environ.get("PYTHONPATH")])]
    changes = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    changes["PYTHONWARNINGS"] = ""  # a filter would hide the warning of a fallback
    if device == "cpu":
        changes["CUDA_VISIBLE_DEVICES"] = ""
    return {**os.environ, **changes}
