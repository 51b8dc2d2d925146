"""Reaches the real `onnxruntime` package, if it is installed, while Tensmith has its name."""

import sys
import threading
from importlib.machinery import PathFinder
from types import ModuleType

NAME, DROP_IN = "onnxruntime", "tensmith.ort"
_EXTENSION = f"{NAME}.capi.onnxruntime_pybind11_state"

_set_aside: dict[str, ModuleType] = {}  # the real modules, since the extension cannot be loaded twice
_lock = threading.RLock()


def is_replaced() -> bool:
    return NAME in sys.modules and sys.modules[NAME] is sys.modules[DROP_IN]


def folder() -> str | None:
    spec = PathFinder.find_spec(NAME)
    return (
        spec.submodule_search_locations[0]
        if spec and spec.origin and spec.submodule_search_locations
        else None
    )


def loaded_extension() -> ModuleType | None:
    """The real engine's native module, if something has imported it."""
    modules = _set_aside.get(_EXTENSION), sys.modules.get(_EXTENSION)
    return next((each for each in modules if each and not hasattr(each, "_is_tensmith")), None)


def set_aside() -> None:
    """Free the package's names in `sys.modules`, unless they are Tensmith's already."""
    with _lock:
        if not is_replaced() or (_EXTENSION in sys.modules and loaded_extension() is sys.modules[_EXTENSION]):
            taken = _take_modules()
            _set_aside.update({name: x for name, x in taken.items() if x and x is not sys.modules[DROP_IN]})


def load() -> ModuleType | None:
    """The real package, once Tensmith has its name. It imports its parts by that name, so it borrows it."""
    with _lock:
        if NAME not in _set_aside and folder():
            set_aside()
            current = _take_modules() | {NAME: sys.modules[DROP_IN]}
            sys.modules.update(_set_aside)
            try:
                import onnxruntime  # type: ignore[import-untyped]  # noqa: F401
            finally:
                _set_aside.update(_take_modules())
                sys.modules.update(current)
        return _set_aside.get(NAME)


def _take_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in [*sys.modules] if name.partition(".")[0] == NAME}
