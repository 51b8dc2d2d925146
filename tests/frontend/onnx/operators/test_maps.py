import pytest

import tensmith
from tensmith.base.errors import InputError, ModelError
from tests.frontend.onnx.models import imported, numbers
from tests.frontend.onnx.text_models import agrees, parse


@pytest.mark.parametrize(
    ("key", "labels"), [("int64", "int64s = [7, -1, 3]"), ("string", 'strings = ["b", "", "é"]')]
)
def test_zip_map_gives_a_dict_for_each_row(key, labels):
    model = parse(f"""(float[n, 3] x) => (seq(map({key}, float)) y) {{
        y = ai.onnx.ml.ZipMap <classlabels_{labels}> (x)
    }}""")
    agrees(model, *({"x": numbers(rows, 3)} for rows in (0, 1, 4, 5, 67)))


def test_zip_map_needs_a_label_for_each_column():
    with pytest.raises(ModelError, match=r"2 labels for float32\[n, 3\]"):
        imported(parse("(float[n, 3] x) => (y) { y = ai.onnx.ml.ZipMap <classlabels_int64s = [1, 2]> (x) }"))


@pytest.mark.parametrize(
    ("key", "words", "feeds"),
    [
        (
            "string",
            'string_vocabulary = ["b", "a", "b", "c"]',
            [{"a": 2.5, "a\0": 7.0, "b": 1.0}, {"z": 1.0}],
        ),
        ("int64", "int64_vocabulary = [5, -9000000000, 0]", [{0: 1.0, -9000000000: 2.0, 4: 3.0}]),
    ],
)
def test_dict_vectorizer_puts_known_keys_in_their_columns(key, words, feeds):
    model = parse(f"(map({key}, float) x) => (y) {{ y = ai.onnx.ml.DictVectorizer <{words}> (x) }}")
    agrees(model, *({"x": each} for each in feeds))


CASTS = """(map(int64, TYPE) x) => (dense, numbers, words) {
    dense = ai.onnx.ml.CastMap (x)
    numbers = ai.onnx.ml.CastMap <cast_to = "TO_INT64", map_form = "SPARSE", max_map = 4> (x)
    words = ai.onnx.ml.CastMap <cast_to = "TO_STRING", map_form = "SPARSE", max_map = 4> (x)
}"""


def test_cast_map_orders_values_by_their_keys():
    agrees(parse(CASTS.replace("TYPE", "float")), {"x": {3: 2.5, 9: 4.0, 1: -1.25}})


def test_a_map_may_hold_strings_and_is_checked():
    with tensmith.compile(parse(CASTS.replace("TYPE", "string"))) as model:
        assert [(x.name, x.dtype, x.kind) for x in model.inputs] == [("x", object, "map")]
        results = model.run({"x": {2: "2.5", 0: "7"}})
        assert [x.tolist() for x in results] == [[[7, 2.5]], [[7, 0, 2, 0]], [["7", "0.f", "2.5", "0.f"]]]
        assert model.run({"x": {}})[0].shape == (1, 0)
        for value, message in [
            ([{0: "1"}], "'x' must be a dict, not a list"),
            ({"0": "1"}, "must have int64 keys, but has '0'"),
            ({2**63: "1"}, "does not fit int64"),
            ({0: 1}, "must hold strings"),
            ({-1: "1"}, "index -1 is out of range"),
        ]:
            with pytest.raises(InputError, match=message):
                model.run({"x": value})
