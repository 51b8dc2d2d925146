import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest
from numpy.testing import assert_array_equal

import tensmith
from tensmith.api import kernel_cache
from tensmith.api.cache import Cache
from tensmith.backends.llvm.queue import CompileQueue
from tests.small_models import lookup, run_python, save

pytestmark = pytest.mark.usefixtures("empty_cache")

X = np.arange(-6, 6, dtype=np.float32).reshape(3, 4)
SUMS = "y = ReduceSum(x, axes)"
BOTH = f"z = Transpose(x) {SUMS}"  # here the sum is the second kernel, and so has another name


def model_of(body):
    outputs = "float[3, 1] y" + ", float[4, 3] z" * (body == BOTH)
    header = '<ir_version: 8, opset_import: ["": 17]>'
    return onnx.parser.parse_model(
        f"{header} m (float[3, 4] x) => ({outputs}) <int64[1] axes = {{1}}> {{ {body} }}"
    )


def check(body, **options):
    with tensmith.compile(model_of(body), **options) as model:
        assert_array_equal(model.run({"x": X})[0], X.sum(1, keepdims=True))


@pytest.fixture
def compiled(monkeypatch):
    """The names of the kernels that LLVM compiles."""
    names, complete = [], CompileQueue._complete

    def record(queue, job, code):
        names.extend([job.title] * (not job.title.startswith("tensmith_")))
        complete(queue, job, code)

    monkeypatch.setattr(CompileQueue, "_complete", record)
    return names


def forget_models(folder):
    for path in folder.glob("*.tsm"):
        path.unlink()


def test_another_model_reuses_a_kernel_and_gets_the_same_artifact(
    compiled, empty_cache, monkeypatch, tmp_path
):
    check(SUMS)
    check(BOTH)
    assert compiled == ["reduce_0", "transpose_0"]
    for name, limit in (("warm", "100"), ("cold", "0")):
        forget_models(empty_cache)
        monkeypatch.setenv("TENSMITH_CACHE_MB", limit)
        with tensmith.compile(model_of(BOTH)) as model:
            model.save(tmp_path / name)
    assert compiled[2:] == ["transpose_0", "reduce_1"]  # a cache that is off is not read
    assert (tmp_path / "warm").read_bytes() == (tmp_path / "cold").read_bytes()


def test_another_target_or_compiler_reuses_nothing(compiled, empty_cache, monkeypatch):
    for target in ("x86-64", "x86-64-v2"):  # their kernels have the same text
        tensmith.compile(model_of(SUMS), target=target).close()
    forget_models(empty_cache)
    monkeypatch.setattr(kernel_cache, "digest_compiler", lambda: "another")
    tensmith.compile(model_of(SUMS), target="x86-64").close()
    assert len(compiled) == 3


@pytest.mark.parametrize(
    "damage", [lambda data, _: b"", lambda data, _: data[:-1] + b"?", lambda _, other: other]
)
def test_a_damaged_kernel_is_compiled_again(compiled, empty_cache, damage):
    check(BOTH)
    files = list((empty_cache / "kernels").iterdir())
    contents = [path.read_bytes() for path in files]
    for path, data, other in zip(files, contents, contents[1:] + contents[:1]):
        path.write_bytes(damage(data, other))
    for _ in range(2):
        forget_models(empty_cache)
        check(BOTH)
    assert len(compiled) == 4


def test_a_folder_that_cannot_be_written_keeps_no_kernel(compiled, empty_cache):
    empty_cache.mkdir()
    (empty_cache / "kernels").touch()  # permissions would not stop root
    check(SUMS)
    check(BOTH)
    assert len(compiled) == 3


def test_processes_may_store_the_same_kernel_together(tmp_path, empty_cache, compiled):
    paths = [save(model_of(body), tmp_path / f"{n}.onnx") for n, body in enumerate((SUMS, BOTH))]
    code = "import sys, tensmith; tensmith.compile(sys.argv[1]).close()"
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run_python, [code] * 2, paths))
    forget_models(empty_cache)
    check(BOTH)
    assert compiled == []


def fill(count, size):
    """Kernels 0 to `count - 1`, of which the last was used last."""
    kernels = Cache().kernels
    for number in range(count):
        kernels.put(str(number), bytes(size))
    kernels.save()
    for number in range(count):
        os.utime(kernels._path(str(number)), (0, number))
    return kernels


def test_kernels_and_models_share_the_limit(empty_cache, monkeypatch):
    monkeypatch.setenv("TENSMITH_CACHE_MB", "1")
    empty_cache.mkdir()
    kernels = fill(20, 20_000)
    assert kernels.get("0")
    for rows in (100_001, 100_002, 100_003):
        tensmith.compile(lookup(rows)).close()
        assert sum(path.stat().st_size for path in empty_cache.rglob("*") if path.is_file()) <= 1_000_000
    assert len(list(empty_cache.glob("*.tsm"))) == 2
    assert kernels.get("0") and kernels.get("19") and not kernels.get("1")


def test_their_number_is_bounded_and_other_files_stay(empty_cache, monkeypatch):
    monkeypatch.setattr(kernel_cache, "MOST_KERNELS", 8)
    (empty_cache / "kernels").mkdir(parents=True)
    mine, abandoned = (empty_cache / "kernels" / name for name in ("mine", f".{'0' * 48}.ab.partial"))
    for path in (mine, abandoned):
        path.touch()
        os.utime(path, (0, 0))
    kernels = fill(9, 10)
    Cache().trim()
    assert [number for number in range(9) if kernels.get(str(number))] == [3, 4, 5, 6, 7, 8]
    assert mine.exists() and not abandoned.exists()
