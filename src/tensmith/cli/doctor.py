"""`tensmith doctor`."""

import io
import os
import platform
import time
from contextlib import closing

import click
import numpy as np

from tensmith.api.cache import Cache
from tensmith.api.options import checked_options
from tensmith.base.errors import TensmithError
from tensmith.base.host import default_threads, host_target
from tensmith.cli import options
from tensmith.cli.display import print_json, print_table
from tensmith.runtime.executable import Executable

_PACKAGES = ("tensmith", "numpy", "llvmlite", "onnx", "huggingface_hub")
_SELF_TEST = """
    <ir_version: 10, opset_import: ["" : 20]>
    square (float[n, n] x) => (float[n, n] y) {
        product = MatMul(x, x)
        y = Relu(product)
    }
"""


@click.command()
@options.json_option
def doctor(as_json: bool) -> None:
    """Describe this machine and installation, and test them."""
    facts: dict[str, object] = {"system": platform.platform(), "python": platform.python_version()}
    problems = []
    for examine in (_versions, _cpu, _cache, _self_test):
        try:
            facts |= examine()
        except Exception as error:  # a broken installation can fail in any way, and the rest still helps
            problems.append(f"{type(error).__name__}: {error}")
    problems = list(dict.fromkeys(problems))
    if as_json:
        print_json({**facts, "problems": problems})
    else:
        rows = [
            (name.replace("_", " ") if name not in _PACKAGES else name, fact) for name, fact in facts.items()
        ]
        print_table([*rows, *(("PROBLEM", problem) for problem in problems)])
    if problems:
        raise SystemExit(1)


def _versions() -> dict[str, object]:
    from importlib.metadata import version

    return {name: version(name) for name in _PACKAGES}


def _cpu() -> dict[str, object]:
    target = host_target()
    return {
        "target": target.name,
        "tuned_for": target.tune,
        "vector_bits": 8 * target.vector_bytes,
        "l1_bytes": target.l1_bytes,
        "l2_bytes": target.l2_bytes,
        "threads": default_threads(),
    }


def _cache() -> dict[str, object]:
    cache = Cache()
    with cache.lock(f"doctor-{os.getpid()}") as writable:
        return {
            "cache_folder": str(cache.folder),
            "cache_writable": writable,
            "cache_used_mb": round(sum(size for _, size in cache.entries()) / 1e6),
            "cache_limit_mb": cache.limit_bytes // 1_000_000,
        }


def _self_test() -> dict[str, object]:
    """Compile and run a small model, past the cache."""
    from onnx import parser

    from tensmith.api.building import build
    from tensmith.frontend.onnx import read_model

    start = time.perf_counter()
    x = np.arange(-600, 769, dtype=np.float32).reshape(37, 37) % 7 - 3  # small integers, so sums are exact
    with io.BytesIO() as file:
        build(read_model(parser.parse_model(_SELF_TEST)), checked_options(None, "host"), file, None)
        with closing(Executable(file)) as executable:
            [y] = executable.run({"x": x})
    if not np.array_equal(y, np.maximum(x @ x, 0)):
        raise TensmithError("the self-test gave a wrong answer")
    return {"self_test": f"passed in {time.perf_counter() - start:.1f} s"}
