import pytest

from tensmith.base.errors import ModelError
from tests.frontend.onnx.models import imported
from tests.frontend.onnx.operators.oracle import check, model_of

MS = "com.microsoft"


def test_operators_that_onnx_dropped():
    check(
        9,
        "float[N,2,M,K] x",
        """y1 = ImageScaler<scale=0.3, bias=[1.0, -2.0]>(x)  y2 = Scale<scale=1.5>(x)
        y3 = Crop<border=[1, 2, 0, 3]>(x)  y4 = Crop<border=[1, 2, 0, 0], scale=[3, 2]>(x)
        y5 = DynamicSlice(x, starts, ends, axes)""",
        "int64[2] starts = {1, -2}, int64[2] ends = {4, 99}, int64[2] axes = {2, 3}",
    )


def test_operators_that_onnx_took_in_later():
    check(
        13,
        "float[N,2,M,K] x, float[N,3,4,2] grid",
        f"""y1 = {MS}.GridSample(x, grid)  y2 = {MS}.Trilu<upper=0>(x, one)
        y3 = {MS}.GridSample<mode="nearest", padding_mode="border", align_corners=1>(x, grid)
        y4 = {MS}.GatherND(x, places)  y5 = {MS}.ExpandDims(x, axis)
        count = Size(x)  y6 = {MS}.Range(one, count)""",
        "int64 one = {1}, int32 axis = {-2}, int64[2,2] places = {0, 1, 0, 0}",
    )


@pytest.mark.parametrize(
    "node",
    ["Crop<border=[3, 0, 3, 0]>", "Crop<border=[0, 2, 0, 0], scale=[3, 1]>", "ImageScaler<bias=[1.0]>"],
)
def test_attributes_that_do_not_fit_the_image_are_refused(node):
    with pytest.raises(ModelError):
        imported(model_of(9, "float[1,2,4,5] x", f"y = {node}(x)"))
