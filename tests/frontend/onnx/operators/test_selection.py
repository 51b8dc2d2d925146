"""Operators that choose elements by their values agree with ONNX Runtime."""

from tests.frontend.onnx.operators.oracle import check


def test_the_largest_and_smallest_break_ties_by_position():
    check(
        11,
        "int64[N,M] a, float[200,N] b",
        "y1, y2 = TopK(a, few)  y3, y4 = TopK<largest=0>(a, few)  y5, y6 = TopK<axis=0>(b, many)",
        "int64[1] few = {4}, int64[1] many = {150}",
    )


def test_sizes_that_depend_on_data_flow_into_later_operators():
    check(
        13,
        "int32[N,M,K] x, bool[M] b",
        """y1 = NonZero(x)  y2 = Compress<axis=1>(x, b)  y3 = Shape(y2)
        places = Transpose(y1)  found = GatherND(x, places)  y4 = Mul(found, found)""",
    )


def test_distinct_elements_and_rows():
    check(
        11,
        "int64[N,M] i, int64[N,2] ii",
        "y1, y2, y3, y4 = Unique<sorted=0>(i)  y5, y6, y7, y8 = Unique<axis=0>(ii)",
        sizes=({"N": 30, "M": 3}, {"N": 1, "M": 1}),
    )


def test_suppression_of_overlapping_boxes():
    check(
        11,
        "float[N,M,4] p, float[N,K,M] scores",
        """y1 = NonMaxSuppression(p, scores, most, overlap, least)
        y2 = NonMaxSuppression<center_point_box=1>(p, scores, most, overlap)
        y3 = NonMaxSuppression(p, scores)""",
        "int64[1] most = {5}, float[1] overlap = {0.1}, float[1] least = {-0.2}",
    )
