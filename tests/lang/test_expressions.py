import re
from pathlib import Path

import numpy as np
import pytest

from tensmith import ModelError, UnsupportedError, lang
from tensmith.lang import const, function, if_, let, var, while_loop

x, k = var("x", ("n", 3)), var("k", (), "int32")
identity = function([x], x, name="identity")


def test_types_follow_from_symbolic_sizes():
    n = x.shape[0]
    assert x[1:].type == x[:-1].type and (x.T @ x * np.sqrt(2)).shape == (3, 3)
    assert lang.pad(x, 1).reshape(-1).shape == (5 * n + 10,) == ("5*n + 10",)
    assert (n - n, (x / n).dtype, (k + n).dtype, (n / 2).dtype) == (0, "float32", "int32", "float64")
    assert str(if_(k > 0, (1, 2.5), (k, 1)).type) == "(int32[], float32[])"


def test_numpys_default_scalars_count_as_numbers_everywhere():
    s, root = var("s"), np.sqrt(2)
    for value in (
        if_(k > 0, root, s),
        function([s], s)(root),
        while_loop(lambda v: v > 2, lambda v: root, s),
    ):
        assert value.dtype == "float32"
    assert x.sum(0, keepdims=np.False_).shape == (3,)
    assert lang.rms_norm(x, np.ones(3, "float32"), epsilon=np.float32(0.1)).shape == x.shape


def test_a_type_error_gives_the_operator_the_rule_the_values_and_the_line():
    with pytest.raises(ModelError) as caught:
        x @ np.ones((4, 2), np.float32)
    assert re.fullmatch(
        r"matmul\(float32\[n, 3\], float32\[4, 2\]\): the inner sizes .* must be equal, but are 3 and 4\n"
        r'  File ".*test_expressions.py", line \d+\n    x @ np.ones\(\(4, 2\), np.float32\)',
        str(caught.value),
    )


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: x + k, "dtypes must be equal, but are float32 and int32"),
        (lambda: x + np.ones(2, np.float32), "broadcast together must be equal, but are 3 and 2"),
        (lambda: k * 0.5, "0.5 cannot be used as int32"),
        (lambda: k + 2**40, "cannot hold"),
        (lambda: k + "one", "needs a tensor"),
        (lambda: x + identity, "needs tensors"),
        (lambda: x[0, 3], r"float32\[n, 3\]\[0, 3\]: index 3 is out of range"),
        (lambda: x[0, 0, 0], "3 indices for 2 axes"),
        (lambda: x[0.5], "must be a Python integer"),
        (lambda: x.sum(axis=2), "axis 2 is out of range"),
        (lambda: x.sum(axes=0), "its parameters are x, axis, keepdims"),
        (lambda: x.sum(keepdims=k > 0), r"keepdims must be True or False, but is bool\[\]"),
        (lambda: k + [k, k], "join tensors with stack"),  # noqa: RUF005
        (lambda: lang.for_loop(2, lambda i, v: x, k), r"for_loop: the next state must be int32\[\],"),
        (lambda: lang.zeros("n"), r"as in x.shape\[0\]"),
        (lambda: 1 if k > 0 else 2, "no truth value"),
        (lambda: 1 if x.shape[0] == 2 else 2, "no truth value"),
        (lambda: range(x.shape[0]), "use for_loop"),
        (lambda: list(x), "no fixed length"),
        (lambda: np.asarray(x), "not an array"),
        (lambda: lang.tuple_(x)[1], "below 1"),
        (lambda: if_(k, x, x), r"must be bool\[\], but is int32\[\]"),
        (lambda: if_(k > 0, x, k), "may differ only in their sizes"),
        (lambda: while_loop(lambda v: v > 0, lambda v: v > 0, k), r"next state must be int32\[\]"),
        (lambda: let(k, x, k), r"let k: the value must be int32\[\]"),
        (lambda: identity(x, x), "calling identity: it takes 1 argument, but was given 2"),
        (lambda: identity(x[:, :2]), r"argument 1 must be float32\[n, 3\], but is float32\[n, 2\]"),
        (lambda: x(1), "not a function"),
        (lambda: function([x + 1], x), "list of variables"),
        (lambda: function([var("v", x.shape[0] + 1)], 0), r"nothing gives a value to the size n \+ 1"),
        (lambda: var("v", (-1,)), "a size must be"),
        (lambda: var("v", (), "complex64"), "not one of the dtypes"),
        (lambda: const([[1], [2, 3]]), "cannot be read as an array"),
        (lambda: const(1.5, "int32"), "must be int32"),
        (lambda: lang.debug(x, "print"), "must be a Python function"),
    ],
)
def test_mistakes_are_refused_on_their_line(write, message):
    with pytest.raises((ModelError, UnsupportedError), match=f"(?s){message}.*test_expressions.py"):
        write()


def test_a_constant_keeps_the_value_that_it_was_given():
    array = np.zeros(2)
    constant = const(array)
    array[:] = 1
    assert str(constant) == "return float64([0.0, 0.0])"


def test_a_module_prints_in_the_order_that_it_runs():
    module = lang.Module()
    main = module.declare("main", [x, k], var("r", (None, 3)))
    grown = while_loop(lambda rows: rows.shape[0] < k, lambda rows: lang.tile(rows, (2, 1)), x)
    module["main"] = function([x, k], if_(k > 9, let("v", k - 1, lambda v: main(x[1:], v)), grown))
    assert (
        f"{module}\n"
        == """\
fn @main(x: float32[n, 3], k: int32[]) -> float32[?1, 3] {
  %0: bool[] = greater(k, 9)
  %1: float32[?1, 3] = if %0 {
    %2: int32[] = subtract(k, 1)
    let v: int32[] = %2
    %3: float32[max(n - 1, 0), 3] = x[1:]
    %4: float32[?2, 3] = @main(%3, v)
    return %4
  } else {
    %5: float32[?3, 3] = while state from x {
      %6: bool[] = less(?3, k)
      return %6
    } do {
      %7: float32[2*?3, 3] = tile(state, (2, 1))
      return %7
    }
    return %5
  }
  return %1
}
"""
    )


def test_a_notebook_shows_names_as_text():
    page = (var("<script>alert('x')</script>") + 1)._repr_html_()
    assert "<script>" not in page and "&lt;script&gt;" in page and "add(" in page


def test_the_docs_name_everything_public():
    docs = Path(__file__).parents[2] / "docs"
    text = "".join(page.read_text() for page in docs.glob("*.md"))
    assert [name for name in lang.__all__ if not re.search(rf"`(lang\.)?{name}\b", text)] == []
