import pytest

from tensmith.base.errors import ModelError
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
