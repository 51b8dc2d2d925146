import numpy as np
import pytest

import tensmith
from tensmith.base.errors import InputError, ModelError
from tests.frontend.onnx.models import folded, imported
from tests.frontend.onnx.text_models import agrees, parse, texts

WORDS = {"s": texts([["b", "a\0"], ["a", ""]]), "i": np.array([0, 2, 7, -(2**63), 2**63 - 1, 10**12])}


def test_the_first_encoders_map_either_way():
    model = """(string[n, 2] s, int64[m] i) => (a, b, c, d, e, f) {
        a = ai.onnx.ml.LabelEncoder <classes_strings = ["a", "b", "a"]> (s)
        b = ai.onnx.ml.LabelEncoder <classes_strings = ["a", "b", "a"], default_string = "?"> (i)
        c = ai.onnx.ml.CategoryMapper <cats_strings = ["", "b"], cats_int64s = [4, 5], default_int64 = 9> (s)
        d = ai.onnx.ml.CategoryMapper <cats_strings = ["x", "y"], cats_int64s = [1000000000000, 2]> (i)
        e = ai.onnx.ml.OneHotEncoder <cats_strings = ["a", "b", "a"]> (s)
        f = ai.onnx.ml.OneHotEncoder <cats_int64s = [7, 0]> (i)
    }"""
    agrees(parse(model, ml=1), WORDS)


@pytest.mark.parametrize("ml", [2, 4])
def test_label_encoder_maps_any_type_to_any_other(ml):
    model = """(string[n, 2] s, int64[m] i, float[k] x) => (a, b, c, d, e) {
        a = ai.onnx.ml.LabelEncoder <keys_strings = ["a", "b"], values_strings = ["b", "c"]> (s)
        b = ai.onnx.ml.LabelEncoder <keys_int64s = [7, 0], values_floats = [0.5, 2.0]> (i)
        c = ai.onnx.ml.LabelEncoder <keys_floats = [1.5, nan, 0.0, -inf], values_int64s = [1, 2, 3, 4]> (x)
        d = ai.onnx.ml.LabelEncoder <keys_floats = [1.5], values_strings = ["x"]> (x)
        e = ai.onnx.ml.OneHotEncoder <cats_int64s = [1, 0]> (x)
    }"""
    agrees(parse(model, ml), {**WORDS, "x": np.array([1.5, np.nan, -0.0, -np.inf, 9], np.float32)})


@pytest.mark.parametrize("count", [1, 2, 3, 7, 8, 9, 100])
def test_the_search_finds_every_key_and_no_other(count):
    keys = np.random.default_rng(count).permutation(count) * 5000 - 9000
    lists = f"keys_int64s = {[*keys.tolist(), int(keys[0])]}, values_int64s = {[*range(count + 1)]}"
    model = parse(f"(int64[3, n] x) => (y) {{ y = ai.onnx.ml.LabelEncoder <{lists}> (x) }}")
    (found,) = folded(model, {"x": np.stack([keys - 1, keys, keys + 1])})
    assert found.tolist() == [[-1] * count, [count, *range(1, count)], [-1] * count]  # the last key counts


def test_an_unknown_category_is_an_error_unless_zeros_is_set():
    node = "[hot] y = ai.onnx.ml.OneHotEncoder <cats_int64s = [3, 4], zeros = 0> (x)"
    with tensmith.compile(parse(f"(int32[n] x) => (y) {{ {node} }}")) as model:
        assert model.run({"x": [4]})[0].tolist() == [[0, 1]]
        with pytest.raises(InputError, match=r"hot.*none of its 2 categories"):
            model.run({"x": [4, 5]})


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("LabelEncoder <keys_int64s = [1, 2], values_int64s = [1]>", "2 keys, but 1 values"),
        (
            'LabelEncoder <keys_strings = ["a"], values_int64s = [1]>',
            "keys are string, but its input is int64",
        ),
        ("LabelEncoder <keys_int64s = [1]>", "one list of values"),
        ('OneHotEncoder <cats_strings = ["a"]>', "must both be strings"),
    ],
)
def test_tables_that_do_not_fit_are_refused(node, message):
    with pytest.raises(ModelError, match=message):
        imported(parse(f"(int64[n] x) => (y) {{ y = ai.onnx.ml.{node} (x) }}"))
