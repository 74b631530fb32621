import ast
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "detector" / "datasets"
# Each may import from its own group and those after it. The base is all that is not named.
ORDER = ["splits", "split_reader holdout merging verify verify_masks", "discover", "readers"]


def rank(module):
    return next((place for place, group in enumerate(ORDER) if module in group.split()), len(ORDER))


def test_imports_run_one_way():
    imports = [
        (path.relative_to(FOLDER).parts[0].removesuffix(".py"), node.module.split(".")[2])
        for path in FOLDER.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("detector.datasets.")
    ]
    assert len(imports) > 100 and [pair for pair in imports if rank(pair[1]) < rank(pair[0])] == []


def test_reading_a_set_needs_no_pytorch():
    script = "import sys, detector.datasets.splits; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=FOLDER.parents[1])
