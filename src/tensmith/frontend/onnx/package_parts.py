"""Loads a module of the `onnx` package without the package.

`import onnx` imports `ml_dtypes`, which can take longer than compiling a model does. The front end needs only
the messages and the schemas, and neither of their modules imports any other of the package. If the program
imports `onnx` later, that is handed the same modules, since an extension cannot be loaded twice.
"""

import sys
import threading
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any


class _Part:
    """The module's finder and loader."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec, self._lock = spec, threading.Lock()
        self._module: ModuleType | None = None

    def load(self) -> ModuleType:
        with self._lock:
            if self._module is None:
                module = module_from_spec(self._spec)
                assert self._spec.loader is not None
                self._spec.loader.exec_module(module)
                self._module = module
            return self._module

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, origin=self._spec.origin) if name == self._spec.name else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self.load()

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self._spec


def load_part(name: str) -> ModuleType:
    """As `import_module(name)`, for a module directly inside `onnx`."""
    package = None if "onnx" in sys.modules else find_spec("onnx")
    if package and (spec := PathFinder.find_spec(name, package.submodule_search_locations)):
        part = _Part(spec)
        sys.meta_path.insert(0, part)
        if "onnx" not in sys.modules:  # another thread may have begun to import it, and missed the finder
            return part.load()
    return import_module(name)
