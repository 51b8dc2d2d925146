import numpy as np
import pytest

from tensmith.base.errors import UnsupportedError
from tests.frontend.onnx.models import agrees, imported, numbers, parse

BRANCH = """step = If (flag) <
    then_branch = a () => (half) { half = Constant <value_float = 0.5> () },
    else_branch = b () => (twice) { twice = Add (one, one) }
>"""


def model(nodes):
    return parse(f"(bool flag, float[1] one, float[n] x, float s) => (y) {{ {nodes} }}")


def test_one_element_of_either_rank_is_broadcast_against_a_vector():
    feeds = {"one": numbers(1), "x": numbers(3), "s": np.float32(2)}
    scaled = model(f"{BRANCH} like = CastLike (x, step) y = Mul (like, step)")
    agrees(scaled, feeds | {"flag": True}, feeds | {"flag": False})


@pytest.mark.parametrize(
    "nodes",
    [
        f"{BRANCH} y = Mul (s, step)",
        f"{BRANCH} y = Mul (step, step)",
        f"{BRANCH} y = Shape (step)",
        BRANCH.replace("step", "y"),
        f"y = If (flag) <then_branch = c () => (step) {{ {BRANCH} }}, "
        "else_branch = d () => (z) { z = Neg (s) }>",
        f"y = Loop (, flag) <body = c (int64 i, bool on) => (off, step) {{ off = Not (on) {BRANCH} }}>",
    ],
    ids=["scalar", "itself", "shape", "output", "branch", "loop"],
)
def test_a_use_that_would_show_the_rank_is_refused(nodes):
    with pytest.raises(UnsupportedError, match=r"the rank of '\w+' depends on data"):
        imported(model(nodes))
