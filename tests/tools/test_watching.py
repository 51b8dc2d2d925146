"""`watch`."""

import numpy as np
import pytest

import tensmith
from tests.tools.models import FEEDS, W, layer, parsed, selection

LOGS = """g(float[n] x) => (float[n] y) {
    [shift] shifted = Sub(x, one)  [log] logs = Log(shifted)  [spread] spread = Sub(logs, logs)  y = Relu(x)
}"""


def test_it_returns_any_named_tensor_in_the_order_asked():
    before = tensmith.live_resources()
    seen = tensmith.watch(layer(), FEEDS, ["same", "w", "product", "x", "squashed"])
    assert list(seen) == ["same", "w", "product", "x", "squashed"]
    product = FEEDS["x"].reshape(-1, 8) @ W
    for name, expected in {"product": product, "same": np.tanh(product / 2), "w": W, **FEEDS}.items():
        np.testing.assert_allclose(seen[name], expected, atol=1e-5)
    assert not np.shares_memory(seen["same"], seen["squashed"]) and seen["w"].flags.writeable
    assert tensmith.live_resources() == before


@pytest.mark.parametrize(
    ("x", "trap", "node", "tensor"),
    [
        ([2, 1], "nonfinite", "log", "logs"),
        ([2, 1], "nan", "spread", "spread"),
        ([2, np.nan], "nan", None, "x"),
    ],
)
def test_it_traps_the_first_value_that_is_not_finite(x, trap, node, tensor):
    model, before = parsed(LOGS, one=np.float32(1)), tensmith.live_resources()
    with pytest.raises(tensmith.NonFiniteError, match=f"{node or 'feeds'}.* in '{tensor}' at .1.") as caught:
        tensmith.watch(model, {"x": x}, ["x", "y"], trap=trap)
    assert (caught.value.node, caught.value.tensor, caught.value.index) == (node, tensor, (1,))
    assert set(caught.value.values) == {"x", tensor}
    assert tensmith.live_resources() == before


def test_without_names_it_returns_all_that_nodes_give():
    seen = tensmith.watch(parsed(LOGS, one=np.float32(1)), {"x": [2, 3]}, trap="nonfinite")
    assert list(seen) == ["shifted", "logs", "spread", "y"]


@pytest.mark.parametrize(
    ("feeds", "names", "message"),
    [
        (FEEDS, ["prodcut"], "no tensor 'prodcut'; did you mean 'product'"),
        (FEEDS, ["project"], "is a node, not a tensor; it gives 'product'"),
        (FEEDS, "y", "must be a list"),
        ({}, ["y"], "missing input 'x'"),
        ({**FEEDS, "z": 1}, ["y"], "unknown input 'z'"),
        ({"x": np.zeros((2, 3, 7))}, ["y"], r"input 'x' has shape \(2, 3, 7\)"),
    ],
)
def test_bad_arguments_are_explained(feeds, names, message):
    with pytest.raises(tensmith.InputError, match=message):
        tensmith.watch(layer(), feeds, names)


def test_sizes_may_depend_on_data():
    seen = tensmith.watch(selection(), {"x": [-1, 7, 0, 0, 9]}, ["places", "y"], trap="nan")
    assert (seen["places"].tolist(), seen["y"].tolist()) == ([[1, 4]], [[1, 2, 1, 2]])


def test_a_value_inside_a_function_is_trapped_under_a_readable_name():
    model = parsed("""g(float[n] x) => (float[n] y) { [outer] y = my.F(x) }
        <domain: "my", opset_import: ["": 17]> F(p) => (q) { [log] t = Log(p) q = Neg(t) }""")
    model.opset_import.add(domain="my", version=1)
    with pytest.raises(tensmith.NonFiniteError, match=r"'outer/log' .* in 'outer#\d+/t'"):
        tensmith.watch(model, {"x": [-1]}, trap="nan")
