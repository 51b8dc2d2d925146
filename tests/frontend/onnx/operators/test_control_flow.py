"""Branches, loops and recurrent layers, each compiled once and held to ONNX Runtime on several inputs."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tensmith
from tensmith.base.errors import InputError, ModelError, UnsupportedError
from tensmith.frontend.onnx import subgraphs
from tests.frontend.onnx.models import agrees, imported, numbers, parse

YES, NO = np.array(True), np.array(False)

DOUBLED_OR_NOT = """(bool c, float[n] x) => (float[?] y) { y = If (c) <
    then_branch = a () => (float[?] r) { r = Concat <axis = 0> (x, x) },
    else_branch = b () => (float[?] r) <float[1] k = {3}> { r = Mul (x, k) }> }"""

GROWING = """(int64 m, float[n] x, float limit) => (float[?] y, float[?] sums) <bool yes = {1}> {
    y, sums = Loop (m, yes, x) <body = b (int64 i, bool c, float[?] v) => (bool go, float[?] w, float sum) {
        count = Cast <to = 1> (i)
        more = Add (x, count)
        w = Concat <axis = 0> (v, more)
        sum = ReduceL1 <keepdims = 0> (w)
        go = Less (sum, limit) }> }"""

PREFIXES = """(int64 m, float[n] x, int64[1] growth) => (float[?, ?] y)
    <int64[1] zero = {0}, int64[1] two = {2}> {
    y = Loop (m, "") <body = b (int64 i, bool c) => (bool go, float[?] part) {
        go = Identity (c)
        extra = Mul (i, growth)
        end = Add (extra, two)
        part = Slice (x, zero, end) }> }"""


def test_branches_may_differ_in_size():
    agrees(parse(DOUBLED_OR_NOT), *({"c": c, "x": numbers(n)} for c in (YES, NO) for n in (0, 3)))


def test_a_known_condition_is_folded_and_its_dead_branch_ignored():
    graph = imported(
        parse("""(float[2] x) => (float[2] y) <bool c = {0}> { y = If (c) <
        then_branch = a () => (float[2] r) { r = Not (x) },
        else_branch = b () => (float[2] r) { r = Neg (x) }> }""")
    )
    assert [node.op.name for node in graph.nodes] == ["neg"]


def test_a_branch_that_does_not_fit_its_operands_fails_only_when_taken():
    model = parse("""(bool c, float[2] x, float[3] z) => (float[2] y) { y = If (c) <
        then_branch = a () => (float[2] r) { r = Add (x, z) },
        else_branch = b () => (float[2] r) { r = Neg (x) }> }""")
    feeds = {"x": numbers(2), "z": numbers(3)}
    with tensmith.compile(model) as program:
        np.testing.assert_array_equal(program.run(feeds | {"c": NO})[0], -feeds["x"])
        with pytest.raises(InputError, match="broadcast"):
            program.run(feeds | {"c": YES})


def test_branches_of_different_ranks_are_refused():
    with pytest.raises(UnsupportedError, match="rank"):
        imported(parse(DOUBLED_OR_NOT.replace("Concat <axis = 0> (x, x)", "Flatten (x)")))


def test_a_body_that_reads_an_undefined_name_is_an_error():
    with pytest.raises(ModelError, match="'ghost', which nothing defines"):
        imported(parse(DOUBLED_OR_NOT.replace("(x, x)", "(x, ghost)")))


def test_a_loop_grows_its_state_and_stops_on_either_condition():
    cases = ((1, 1e9), (40, 1e9), (2**63 - 1, 100))
    agrees(parse(GROWING), *({"m": np.array(m), "x": numbers(3), "limit": np.float32(x)} for m, x in cases))


def test_a_loop_may_take_no_steps():
    with tensmith.compile(parse(GROWING)) as program:
        y, sums = program.run({"m": np.array(-1), "x": numbers(3), "limit": np.float32(0)})
    np.testing.assert_array_equal(y, numbers(3))
    assert sums.shape == (0,)


def test_scan_outputs_may_take_their_shape_from_the_body_but_must_keep_it():
    feeds = {"m": np.array(200_000), "x": numbers(9)}  # copying the stack at each step would take minutes
    with tensmith.compile(parse(PREFIXES)) as program:
        np.testing.assert_array_equal(
            program.run(feeds | {"growth": [0]})[0], np.tile(numbers(9)[:2], (200_000, 1))
        )
        with pytest.raises(InputError, match="went from 2 to 3"):
            program.run(feeds | {"growth": [1]})


def test_scan_follows_its_axes_and_directions():
    model = parse("""(float[b] s, float[b, t] x, float[t, b] z) => (float[b] last, float[b, t] y) {
        last, y = Scan (s, x, z) <num_scan_inputs = 2,
            scan_input_axes = [1, 0], scan_input_directions = [0, 1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[b] v, float[b] p, float[b] q) => (float[b] w, float[b] out) {
                m = Mul (v, p)
                w = Add (m, q)
                out = Neg (w) }> }""")
    agrees(model, *({"s": numbers(b), "x": numbers(b, t), "z": numbers(t, b)} for b, t in ((1, 1), (3, 7))))


@pytest.mark.parametrize(
    ("kind", "gates", "attributes"),
    [
        (
            "RNN",
            1,
            {
                "activations": ["LeakyRelu", "ScaledTanh"],
                "activation_alpha": [0.3, 2.0],
                "activation_beta": [0.5, 0.5],
            },
        ),
        ("GRU", 3, {"linear_before_reset": 1, "clip": 0.8}),
        ("GRU", 3, {"direction": "reverse"}),
        ("LSTM", 4, {"clip": 0.8}),
        ("LSTM", 4, {"direction": "forward", "input_forget": 1}),
    ],
)
def test_recurrent_layers_take_rows_of_different_lengths(kind, gates, attributes):
    sides, states = 1 if "direction" in attributes else 2, ["h", "c"] if kind == "LSTM" else ["h"]
    weights = {
        "w": numbers(sides, gates * 5, 3),
        "r": numbers(sides, gates * 5, 5),
        "b": numbers(sides, gates * 10),
    }
    weights |= {"p": numbers(sides, 15)} if kind == "LSTM" else {}
    operands, outputs = (
        ["x", "w", "r", "b", "lengths", *states, *weights.keys() & {"p"}],
        ["y", *map(str.upper, states)],
    )
    node = helper.make_node(
        kind, operands, outputs, hidden_size=5, **{"direction": "bidirectional"} | attributes
    )
    declared = "".join(f", float[{sides}, n, 5] {name}" for name in states)
    model = parse(f"(float[t, n, 3] x, int32[n] lengths{declared}) => () {{}}")
    model.graph.node.append(node)
    model.graph.output.extend(
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs
    )
    model.graph.initializer.extend(numpy_helper.from_array(x / 2, name) for name, x in weights.items())
    agrees(
        model,
        *(
            {"x": numbers(max(lengths), len(lengths), 3), "lengths": np.int32(lengths)}
            | {name: numbers(sides, len(lengths), 5) * (place + 1) for place, name in enumerate(states)}
            for lengths in ([1], [6, 2, 0, 5])
        ),
    )


def nested_loops(depth, innermost):
    """Each carries a vector of one element into the next."""
    body = innermost
    for level in range(depth):
        header = f"b (int64 i{level}, bool c{level}, float[?] v) => (bool c{level}, float[?] w)"
        body = f'w = Loop (m, "", x) <body = {header} {{ {body} }}>'
    return parse(f"(int64 m, float[1] x) => (float[?] w) {{ {body} }}")


def test_nesting_has_a_limit():
    imported(nested_loops(subgraphs.DEEPEST_GRAPHS, "w = Neg (v)"))
    with pytest.raises(UnsupportedError, match="nested more than"):
        imported(nested_loops(subgraphs.DEEPEST_GRAPHS + 1, "w = Neg (v)"))


def test_nested_loops_cannot_make_the_import_take_exponential_time():
    with pytest.raises(UnsupportedError, match="too many nested loops"):
        imported(nested_loops(20, "w = Concat <axis = 0> (v, v)"))


def test_the_number_of_nodes_has_a_limit(monkeypatch):
    monkeypatch.setattr(subgraphs, "MOST_NODES", 2)
    with pytest.raises(UnsupportedError, match="more than 2 nodes"):
        imported(parse(DOUBLED_OR_NOT))
