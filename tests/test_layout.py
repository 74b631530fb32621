"""The rules of docs/development/architecture.md that a program can check."""

import ast
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from torch import nn

PACKAGE = Path(__file__).parents[1] / "detector"
# Each may import only from the groups after its own.
ORDER = ["__main__", "cli", "__init__", "api", "training deploy", "inference", "reports", "scoring weights"]
ORDER += ["autofit", "loading", "datasets model", "compat", "ops", "config", "runtime", "batch errors", "portable"]
RANKS = {name: rank for rank, group in enumerate(ORDER) for name in group.split()}


def nodes(kind):
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        yield from ((own, node) for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, kind))


def test_imports_run_one_way_and_take_public_names():
    imports = [(own, node) for own, node in nodes(ast.ImportFrom) if node.module.startswith("detector.")]
    assert len(imports) > 100
    for own, node in imports:
        if (own, node.module) == ("portable", "detector.config.model"):  # for type checkers alone
            continue
        other, names = node.module.split(".")[1], [*node.module.split("."), *(name.name for name in node.names)]
        if other != own:
            assert RANKS[other] > RANKS[own], f"{own} imports {node.module}"
            assert not any(name.startswith("_") for name in names), f"{own} imports {names}"


def test_compat_imports_only_the_ops_and_nothing_imports_it():
    imports = {(own, node.module.split(".")[1]) for own, node in nodes(ast.ImportFrom) if "detector." in node.module}
    assert {pair for pair in imports if "compat" in pair} == {
        ("compat", "compat"),
        ("compat", "ops"),
        ("compat", "runtime"),
    }


def test_only_the_command_line_prints_or_exits():
    callers = {own for own, node in nodes(ast.Call) if ast.unparse(node.func) in ("print", "sys.exit", "exit")}
    assert callers == {"cli", "portable"}  # the latter in the command of run_model.py


def test_one_module_uses_the_private_names_of_pytorch():
    files = [path for path in PACKAGE.rglob("*.py") if path.name != "torch_private.py"]
    walked = [(path.name, node) for path in files for node in ast.walk(ast.parse(path.read_bytes()))]
    ours, used = {"_replace", "_asdict", "_fields", "_make", "_exit"}, set()  # those of NamedTuple and os are public
    for file, node in walked:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            ours.add(node.name)
            if hasattr(nn.Module, node.name):  # an override
                used.add((file, node.name))
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            ours.add(node.id)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self" and isinstance(node.ctx, ast.Store):
            ours.add(node.attr)
        elif isinstance(node, ast.Attribute):
            used.add((file, node.attr))
            assert not re.match(r"torch[.\w]*\._[^_]", ast.unparse(node)), f"{file} uses {node.attr}"
        elif isinstance(node, ast.Import | ast.ImportFrom) and ast.unparse(node).split()[1].startswith("torch"):
            used.update((file, name) for name in re.findall(r"\w+", ast.unparse(node)))
    ours -= set(dir(nn.Module()))
    assert not {(file, name) for file, name in used if re.match("_[^_]", name) and name not in ours}


def test_folders_stay_small_and_no_file_name_occurs_twice():
    files = [path for path in PACKAGE.rglob("*.py") if not path.name.startswith("__")]
    assert [name for name, count in Counter(path.name for path in files).items() if count > 1] == []
    assert [folder.name for folder, count in Counter(path.parent for path in files).items() if count > 16] == [
        "readers"
    ]


@pytest.mark.slow
def test_importing_changes_nothing_global():
    script = """
import logging, signal, warnings
import torch, torchvision
from PIL import Image
def state():
    return Image.MAX_IMAGE_PIXELS, logging.root.handlers[:], signal.getsignal(2), warnings.formatwarning
before = state()
import detector.api, detector.cli, detector.reports.data_check
assert state() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)
