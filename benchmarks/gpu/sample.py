"""A child for `compute-sanitizer`: each kind of kernel at ragged sizes, checked against the CPU."""

import numpy as np
import onnx.parser

import tensmith

SOURCE = """
    <ir_version: 10, opset_import: ["": 23]>
    sample (float[2, 8, 13, 11] x, float[24, 8, 3, 3] w, float[24, 1, 3, 3] d, float[143, 64] m, float[64] g)
        => (float[2, 1, 24, 64] attended, float[2, 1, 24, 3] best, float[2, 1, 24, 64] sums) {
        image = Conv<pads = [1, 1, 1, 1]>(x, w)
        filtered = Conv<pads = [1, 1, 1, 1], group = 24>(image, d)
        shape = Constant<value_ints = [2, 1, 24, 143]>()
        rows = Reshape(filtered, shape)
        product = MatMul(rows, m)
        q = LayerNormalization(product, g)
        attended = Attention<is_causal = 1>(q, q, q)
        shares = Softmax(q)
        k = Constant<value_ints = [3]>()
        best, places = TopK(shares, k)
        axis = Constant<value_int = 3>()
        sums = CumSum(shares, axis)
    }"""
TOLERANCES = {"exact": 1e-4, "fast": 5e-2}  # relative, in the L2 norm


def main() -> None:
    source, rng = onnx.parser.parse_model(SOURCE), np.random.default_rng(0)
    with tensmith.compile(source) as model:
        feeds = {info.name: rng.standard_normal(info.shape, np.float32) for info in model.inputs}
        expected = model.run(feeds)
    for precision, tolerance in TOLERANCES.items():
        with tensmith.compile(source, target="cuda", precision=precision) as model:
            for _ in range(3):  # the last replays a graph
                for info, actual, right in zip(model.outputs, model.run(feeds), expected, strict=True):
                    if not (error := np.linalg.norm(actual - right) / np.linalg.norm(right)) <= tolerance:
                        raise SystemExit(f"with {precision!r}, {info.name!r} is off by {error:.2g}")


if __name__ == "__main__":
    main()
