import pytest

from tests.frontend.onnx.operators.oracle import check


@pytest.mark.parametrize(("width", "direction"), [(1, "forward"), (17, "bidirectional"), (32, "reverse")])
def test_small_lstms_keep_their_state_from_step_to_step(width, direction):
    sides = 1 + (direction == "bidirectional")
    weights = f"float[{sides}, {4 * width}, 3] w, float[{sides}, {4 * width}, {width}] r"
    inputs = f"float[M, N, 3] x, {weights}, float[{sides}, {8 * width}] b, float[{sides}, N, {width}] h"
    body = f"""
        c = Neg(h)
        small = Mul(r, share)
        y1, y2, y3 = LSTM<hidden_size = {width}, direction = "{direction}">(x, w, small, b, "", h, c)
    """
    check(21, inputs, body, "float share = {0.2}")
