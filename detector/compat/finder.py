"""The import hook that supplies the missing modules, and patches mmcv and mmdet once they are imported."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_DCN_V2, _MMCV_EXT = "detector.compat.dcn_v2", "detector.compat.mmcv_ext"
# For a package, the module whose `apply()` patches it.
_PATCHES = {"mmcv.ops": "detector.compat.mmcv_patches", "mmdet.models": "detector.compat.mmdet_patches"}


class Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name == "dcn_v2":
            return ModuleSpec(name, _AliasLoader(_DCN_V2))
        if name == "mmcv._ext":
            return self._installed_spec(name, path) or ModuleSpec(name, _AliasLoader(_MMCV_EXT))
        if name in _PATCHES and (spec := self._installed_spec(name, path)):
            _patch_after_import(spec)
            return spec
        return None

    def _installed_spec(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        """Return what Python would import without this finder."""
        specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        return next(filter(None, specs), None)


class _AliasLoader(Loader):
    """Makes an import give one of our modules."""

    def __init__(self, ours: str) -> None:
        self.ours = ours

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(self.ours)


def _patch_after_import(spec: ModuleSpec) -> None:
    """Extend the package's own loader, so that it still serves the package's source and data files."""
    assert spec.loader is not None
    execute = spec.loader.exec_module

    def execute_and_patch(module: ModuleType) -> None:
        execute(module)
        mmcv_is_ours = getattr(sys.modules.get("mmcv._ext"), "__name__", None) == _MMCV_EXT
        if module.__name__ == spec.name and mmcv_is_ours:
            import_module(_PATCHES[spec.name]).apply()

    spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
