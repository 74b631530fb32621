"""Assembling run_model.py from the package's own source, so that an export and `predict` run the same code.

The file is the modules below, one after another, without the functions, classes and methods that its command never
reaches. What it does reach may use only the standard library, NumPy, Pillow and ONNX Runtime.
"""

import ast
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from detector import __version__

_PACKAGE = Path(__file__).parents[1]
# Each module comes after those that it imports. The value is its section's title.
_MODULES = {
    "errors": "Errors",
    "runtime/files": "The export's format",
    "data/pixels": "Pixels: orientation, contrast and size",
    "data/images": "Image files",
    "data/rle": "COCO's run-length encoding",
    "data/masks": "Masks",
    "data/pasting": "From the graph's grids to masks",
    "data/detections": "Detections",
    "data/tiles": "Where the tiles lie",
    "inference/tile_merging": "Merging the tiles' detections",
    "inference/runner": "The detector",
    "cli/run_model": "The command",
}
_DOCSTRING = f'''"""Run a detector that was exported to ONNX. From amp-detector {__version__}, under the MIT licence.

It needs Python 3.10 or later, and: pip install numpy pillow onnxruntime

    python run_model.py photo.jpg photos/       # uses model.onnx beside this file, and prints JSON

    from run_model import Detector
    found = Detector("model.onnx")("photo.jpg")  # boxes, scores, labels, and masks if the model has them

To read it, start at the class Detector near the end.
"""'''
_CONFIG_TYPE = "ModelConfig = SimpleNamespace  # the model's keys, from the file's metadata"
_ENDING = 'if __name__ == "__main__":\n    sys.exit(main())'


@dataclass(frozen=True, eq=False)
class _Definition:
    """A function, a constant, a method, or a class without its methods."""

    module: str
    names: frozenset[str]  # that it defines
    text: str  # with the comments and empty lines before it
    uses: frozenset[str]  # names, and attributes with their dot
    owner: "_Definition | None" = None  # a method's class

    def is_reached(self, used: set[str]) -> bool:
        if self.owner is None:
            return not self.names.isdisjoint(used)
        return self.owner.is_reached(used) and any(f".{name}" in used or name.startswith("__") for name in self.names)


def runner_source() -> str:
    """Return the text of run_model.py."""
    sources = {module: (_PACKAGE / f"{module}.py").read_text(encoding="utf-8") for module in _MODULES}
    definitions = [one for module, source in sources.items() for one in _definitions(module, source)]
    used = {"main"}
    while new := {name for one in definitions if one.is_reached(used) for name in one.uses} - used:
        used |= new

    sections: dict[str, str] = defaultdict(str)
    defined: set[str] = set()
    for one in definitions:
        if one.is_reached(used) and (one.owner or one.names.isdisjoint(defined)):  # two modules may share a type alias
            sections[one.module] += one.text
            defined |= set() if one.owner else one.names
    body = [f"# ---- {_MODULES[module]} ----\n\n\n{text.strip()}" for module, text in sections.items()]
    head = "\n\n".join([_DOCSTRING, _imports(list(sources.values()), used), _CONFIG_TYPE])
    return "\n\n\n".join([head, *body, _ENDING]) + "\n"


def _definitions(module: str, source: str) -> Iterator[_Definition]:
    lines, done = source.splitlines(keepends=True), 0

    def text_through(node: ast.stmt) -> str:
        nonlocal done
        first, done = done, node.end_lineno or done
        return "".join(lines[first:done])

    for node in ast.parse(source).body:
        if isinstance(node, ast.ClassDef):
            methods = [part for part in node.body if isinstance(part, ast.FunctionDef)]
            fields = [part for part in node.body if part not in methods]  # they come before the methods
            text = text_through(fields[-1])
            yield (
                owner := _Definition(
                    module, frozenset([node.name]), text, _uses(*node.decorator_list, *node.bases, *fields)
                )
            )
            for method in methods:
                yield _Definition(module, frozenset([method.name]), text_through(method), _uses(method), owner)
        elif isinstance(node, ast.FunctionDef):
            yield _Definition(module, frozenset([node.name]), text_through(node), _uses(node))
        elif isinstance(node, ast.Assign):
            yield _Definition(module, _uses(*node.targets), text_through(node), _uses(node.value))
        else:  # the docstring and the imports
            text_through(node)


def _uses(*nodes: ast.AST) -> frozenset[str]:
    parts = [part for node in nodes for part in ast.walk(node)]
    names = [part.id for part in parts if isinstance(part, ast.Name)]
    return frozenset([*names, *(f".{part.attr}" for part in parts if isinstance(part, ast.Attribute))])


def _imports(sources: Sequence[str], used: set[str]) -> str:
    """Return the sources' imports of names that are used and not ours, the standard library's first."""
    whole: set[str] = set()
    members: dict[str, set[str]] = defaultdict(set)
    for node in (node for source in sources for node in ast.parse(source).body):
        if isinstance(node, ast.Import):
            whole |= {ast.unparse(alias) for alias in node.names if (alias.asname or alias.name) in used}
        elif isinstance(node, ast.ImportFrom) and not str(node.module).startswith("detector"):
            members[str(node.module)] |= {alias.name for alias in node.names} & used
    lines = [f"import {module}" for module in sorted(whole)]
    lines += [f"from {module} import {', '.join(sorted(names))}" for module, names in sorted(members.items()) if names]
    standard = [line for line in lines if line.split()[1].partition(".")[0] in sys.stdlib_module_names]
    return "\n".join([*standard, "", *(line for line in lines if line not in standard)])
