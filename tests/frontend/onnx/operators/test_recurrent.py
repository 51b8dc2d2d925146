import pytest

from tests.frontend.onnx.operators.oracle import check


@pytest.mark.parametrize(
    ("kind", "width", "options"),
    [
        ("LSTM", 1, 'direction = "forward"'),
        ("LSTM", 17, 'direction = "bidirectional"'),
        ("LSTM", 67, 'direction = "reverse"'),
        ("GRU", 31, 'direction = "reverse"'),
        ("GRU", 16, "linear_before_reset = 1"),
    ],
)
def test_layers_keep_their_state_from_step_to_step(kind, width, options):
    sides, rows = 1 + ("bidirectional" in options), width * (4 if kind == "LSTM" else 3)
    weights = f"float[{sides}, {rows}, 3] w, float[{sides}, {rows}, {width}] r, float[{sides}, {2 * rows}] b"
    outputs, state = ("y1, y2, y3", "h, c") if kind == "LSTM" else ("y1, y2", "c")
    body = f"""
        c = Neg(h)
        small = Mul(r, share)
        {outputs} = {kind}<hidden_size = {width}, {options}>(x, w, small, b, "", {state})
    """
    check(21, f"float[M, N, 3] x, {weights}, float[{sides}, N, {width}] h", body, "float share = {0.1}")
