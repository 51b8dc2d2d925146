"""Runs a Python program with Tensmith in the place of ONNX Runtime."""

import os
import runpy
import sys
from importlib.util import find_spec
from typing import NoReturn

from tensmith.ort.installing import install

USAGE = "usage: python -m tensmith.ort [--fallback] (SCRIPT | -m MODULE) [ARGUMENT]..."
HELP = f"""{USAGE}

Run a Python program in which `import onnxruntime` gives Tensmith.

  --fallback  run a model that Tensmith refuses on the real ONNX Runtime, with a warning"""


def main(arguments: list[str]) -> None:
    """Parsed by hand, since all that follows the program's name is the program's own."""
    if fallback := arguments[:1] == ["--fallback"]:
        arguments = arguments[1:]
    match arguments:
        case ["-h" | "--help", *_]:
            print(HELP)
        case ["-m", module, *rest]:
            install(fallback)
            if not module or module.startswith(".") or find_spec(module.partition(".")[0]) is None:
                _refuse(f"there is no module named {module!r}")
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_] if not script.startswith("-"):
            if not os.path.exists(script):
                _refuse(f"{script!r} does not exist")
            install(fallback)
            sys.argv = arguments
            if not sys.flags.safe_path:  # as `python SCRIPT` has it, in place of the working folder
                sys.path[0] = os.path.dirname(os.path.realpath(script))
            runpy.run_path(script, run_name="__main__")
        case [] | ["-m"]:
            _refuse("name a script or a module to run")
        case _:
            _refuse(f"unknown option {arguments[0]!r}")


def _refuse(reason: str) -> NoReturn:
    print(f"{USAGE}\nerror: {reason}", file=sys.stderr)
    sys.exit(2)


if __name__ == "__main__":
    main(sys.argv[1:])
