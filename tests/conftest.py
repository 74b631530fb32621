import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets that docs/architecture.md lists."""
    folder = Path(os.environ.get("DETECTOR_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("no real data sets: set DETECTOR_TEST_DATA")
    return folder
