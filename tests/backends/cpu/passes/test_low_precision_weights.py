import ml_dtypes
import numpy as np
import pytest

import tensmith
from benchmarks.engines import relative_error
from tests.compiler.harness import normal
from tests.small_models import parse

DEPTH, WIDTH = 256, 200


def check(model, weight_bytes, tolerance, oracle, dtype=np.float32):
    """The answers are right, and a kernel reads the weight at its stored size."""
    model.opset_import[0].version = 21
    with tensmith.compile(model) as compiled:
        for rows in (1, 9):
            x = normal(rows, DEPTH, dtype=dtype)
            assert relative_error(compiled.run({"x": x})[0], oracle(x)) < tolerance
        calls = compiled.profile({"x": x[:1]}, runs=1, warmup=0).calls
    assert weight_bytes <= max(call.bytes for call in calls) < 1.6 * weight_bytes


def test_float16_weights_stay_float16():
    w = normal(DEPTH, WIDTH, dtype=np.float16)
    model = parse(f"g (float16[m, {DEPTH}] x) => (float16[m, {WIDTH}] y) {{ y = MatMul(x, w) }}", w=w)
    check(model, w.nbytes, 1e-3, lambda x: x.astype(float) @ w, np.float16)


@pytest.mark.parametrize(
    ("dtype", "block", "has_zeros", "transposed"),
    [
        (ml_dtypes.int4, 32, False, False),
        (ml_dtypes.uint4, 64, True, True),
        (ml_dtypes.uint4, 64, False, False),
        (np.int8, 0, True, False),
        (np.uint8, 0, True, True),
    ],
)
def test_dequantised_weights_stay_codes(dtype, block, has_zeros, transposed):
    random, limits = np.random.default_rng(0), ml_dtypes.iinfo(dtype)
    blocks = (DEPTH // block, WIDTH) if block else (1, WIDTH)
    q, z = (random.integers(limits.min, limits.max + 1, shape) for shape in ((DEPTH, WIDTH), blocks))
    s = random.uniform(0.5, 1, blocks).astype(np.float32)
    w = (q - np.repeat(z * has_zeros, DEPTH // blocks[0], 0)) * np.repeat(s, DEPTH // blocks[0], 0)
    stored = {"q": q.astype(dtype), "s": s, **({"z": z.astype(dtype)} if has_zeros else {})}
    stored = {name: x[0] if len(x) == 1 else x.T.copy() if transposed else x for name, x in stored.items()}
    attributes = f"axis = {int(transposed == bool(block))}, block_size = {block}"
    graph = f"""g (float[m, {DEPTH}] x) => (float[m, {WIDTH}] y) {{
        w = DequantizeLinear<{attributes}>({", ".join(stored)})
        y = Gemm<transB = {int(transposed)}>(x, w)
    }}"""
    check(parse(graph, **stored), q.size * limits.bits // 8, 1e-5, lambda x: x @ w)


def test_blocks_that_are_shorter_than_a_word_are_not_decoded_at_every_run():
    q = np.random.default_rng(0).integers(-8, 8, (1024, 4400), np.int8)
    graph = """g (float[1, 1024] x) => (float[1, 4400] y) {
        w = DequantizeLinear<axis = 0, block_size = 4>(q, s)
        y = MatMul(x, w)
    }"""
    model = parse(graph, q=q.astype(ml_dtypes.int4), s=np.ones((256, 4400), np.float32))
    model.opset_import[0].version = 21
    feeds = {"x": np.ones((1, 1024), np.float32)}
    with tensmith.compile(model) as compiled:
        np.testing.assert_array_equal(compiled.run(feeds)[0][0], q.sum(0))
        assert [call.name for call in compiled.profile(feeds, runs=1, warmup=0).calls] == ["matmul"]
