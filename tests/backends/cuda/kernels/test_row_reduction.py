import numpy as np
import pytest

from tensmith.base.errors import InputError
from tensmith.ir.graph.node import constant
from tensmith.ops.elementwise import add, mul, sub
from tensmith.ops.indexing import gather
from tensmith.ops.movement import flip
from tensmith.ops.normalization import layer_norm, log_softmax, softmax
from tensmith.ops.reduction import reduce, total
from tests.backends.cpu.kernels.test_row_reduction import numpy_softmax
from tests.backends.cuda.kernels.compiled import Compiled
from tests.compiler.harness import assert_close, normal, tensor


def standardized(z):
    return (z - z.mean(-1, keepdims=True)) / np.sqrt(z.var(-1, keepdims=True) + 1e-5)


def test_a_norm_reads_each_vector_once_with_what_feeds_it():
    x, y, scale = tensor("x", 5, 768), tensor("y", 5, 768), normal(768)
    case = [normal(5, 768), normal(5, 768) ** 2]
    compiled = Compiled([x, y], layer_norm(add(x, y), constant(scale), None, 1, 1e-5)[0], team=64)
    (launch,) = compiled.check(lambda a, b: standardized(a + b) * scale, case).launches(*case)
    assert sum(site.read_sectors for site in launch.sites) * 32 == 3 * case[0].nbytes
    assert compiled.ptx[0].count("ld.global") == compiled.ptx[0].count("ld.global.nc.v") == 9


@pytest.mark.parametrize("team", [256, 512, 1024])
def test_softmax_is_one_kernel_at_any_length(team):
    x = tensor("x", "rows", "n")
    sizes = [(0, 3), (3, 0), (1, 1), (37, 31), (3, 33), (2, 511), (2, 512), (3, 513), (2, 4099)]
    cases = [[normal(*size) * 30] for size in sizes]
    cases[3][0][:3, 7], cases[3][0][3] = (np.nan, np.inf, -np.inf), -np.inf
    assert len(Compiled([x], softmax(x, 1), team=team).check(numpy_softmax, *cases).ptx) == 1


@pytest.mark.parametrize("n", [2, 3, 8, 31, 33, 130, 1024, 4097, 16384, 16388])
def test_fixed_lengths(n):
    x = tensor("x", "rows", n)
    cases = [[normal(rows, n)] for rows in (1, 131 if n < 1000 else 3)]
    Compiled([x], log_softmax(x, 1)).check(lambda a: np.log(numpy_softmax(a)), *cases)


@pytest.mark.parametrize("n", [100, 1500])
def test_each_team(n):
    x = tensor("x", 19, n)
    for team in Compiled([x], softmax(x, 1)).options["team"]:
        Compiled([x], softmax(x, 1), team=team).check(numpy_softmax, [normal(19, n)])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 1e-3), ("bfloat16", 8e-3), ("float64", 1e-13)])
def test_other_floats(dtype, tolerance):
    x = tensor("x", 7, 200, dtype=dtype)
    case = [normal(7, 200, dtype=x.dtype.numpy)]
    Compiled([x], softmax(x, 1)).check(numpy_softmax, case, tolerance=tolerance)


@pytest.mark.parametrize(("dtype", "combiner"), [("int8", "min"), ("int64", "sum"), ("uint16", "max")])
def test_integers(dtype, combiner):
    x, case = tensor("x", 9, 300, dtype=dtype), [(abs(normal(9, 300)) * 20).astype(dtype)]
    compiled = Compiled([x], sub(reduce(x, combiner=combiner, axes=(1,)), x))
    compiled.check(lambda a: getattr(a, combiner)(1, keepdims=True) - a, case, tolerance=0)


def test_a_long_sum_is_accurate():
    x, terms = tensor("x", 1, "n"), np.full((1, 1_000_003), 0.7, np.float32)
    (actual,) = Compiled([x], add(x, total(x, (1,))), team=256).run([terms])
    np.testing.assert_allclose(actual, terms + terms.sum(dtype=float), rtol=3e-6)


def test_a_view_that_is_read_at_two_places_gives_each_its_own_element():
    x = tensor("x", "n", "n")
    view = flip(x, [0])
    compiled = Compiled([x], add(mul(view, total(view, (1,))), flip(view, [1])))
    compiled.check(lambda a: a[::-1] * a[::-1].sum(1, keepdims=True) + a[::-1, ::-1], [normal(37, 37)])


def test_embeddings_are_looked_up_inside_the_norm():
    ids, table = tensor("ids", "n", dtype="int64"), normal(11, 64)
    compiled = Compiled(
        [ids], layer_norm(gather(constant(table), ids, axis=0), constant(normal(64)), None, 1, 1e-5)[0]
    )
    assert_close(*compiled.run([good := np.arange(-11, 10)]), standardized(table[good]) * normal(64))
    assert len(compiled.ptx) == 1
    with pytest.raises(InputError, match="index 11 is out of range"):
        compiled.run([np.array([3, 11, 2])])
