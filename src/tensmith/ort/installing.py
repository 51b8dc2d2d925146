"""Makes `import onnxruntime` give Tensmith.

With this package under that name, Python finds `onnxruntime.capi` in this folder. `Finder` supplies the rest.
"""

import os
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from types import ModuleType

from tensmith.ort import fallback as falling_back
from tensmith.ort import real_package
from tensmith.ort.options import VERSION
from tensmith.ort.real_package import DROP_IN, NAME


def install(fallback: bool = False) -> None:
    """From now on `import onnxruntime`, and its submodules, give Tensmith.

    With `fallback`, a model that Tensmith refuses goes to the real ONNX Runtime, with a warning.
    """
    real_package.set_aside()
    sys.modules[NAME] = sys.modules[DROP_IN]
    falling_back.enabled = fallback
    if fallback:
        real_package.load()  # now, before another thread could import it while it has its name back


class Finder(DistributionFinder):
    """Finds the real package's Python tools, and describes a distribution if there is no real one.

    It is asked last, and answers only while Tensmith has the package's name.
    """

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        parent = fullname.rpartition(".")[0]
        if (
            parent in (NAME, f"{NAME}.capi")
            and real_package.is_replaced()
            and (root := real_package.folder())
        ):
            return PathFinder.find_spec(fullname, [os.path.join(root, *parent.split(".")[1:])])
        return None

    def find_distributions(self, context: DistributionFinder.Context | None = None) -> Iterable[Distribution]:
        is_asked = context is not None and (context.name or NAME).lower() == NAME
        return (
            [_Distribution()] if is_asked and real_package.is_replaced() and not real_package.folder() else []
        )


class _Distribution(Distribution):
    def read_text(self, filename: str) -> str | None:
        metadata = f"Metadata-Version: 2.1\nName: {NAME}\nVersion: {VERSION}\nSummary: Tensmith's drop-in\n"
        return {"METADATA": metadata, "top_level.txt": NAME}.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path
