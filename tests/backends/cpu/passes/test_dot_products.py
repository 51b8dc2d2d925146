import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from tensmith.api.targets import resolve_target
from tensmith.backends import backend_for
from tensmith.backends.cpu.passes.dot_products import use_dots
from tensmith.base.dtypes import float32, int32, uint8
from tensmith.base.host import host_target
from tensmith.compiler.observer import Observer
from tensmith.compiler.pipeline import optimise
from tensmith.ir.expr.dots import BFLOAT16_PAIRS, BYTE_PAIRS, INT16_PAIRS, MIXED_BYTES, SIGNED_BYTES
from tensmith.ir.graph.graph import ancestors, trace
from tensmith.ir.graph.node import constant
from tensmith.ops.elementwise import add, cast, div, mul, sub
from tensmith.ops.movement import transpose
from tensmith.ops.products import conv, matmul
from tensmith.ops.quantization import dequantize, saturate
from tests.backends.cpu.kernels.conv.test_conv import convolve, windows_for
from tests.compiler.harness import TARGETS, check, normal, program_of, run_program, tensor
from tests.native import assembly_of

# A dot product that the target has no instruction for is spelled out, so every host checks every packing.
on_dot_targets = pytest.mark.parametrize("target", [TARGETS[0], host_target()], ids=["base", "host"])
on_integer_dots = pytest.mark.parametrize("dot", [INT16_PAIRS, MIXED_BYTES, SIGNED_BYTES], ids=repr)


def stored(dtype, *shape):
    """Mostly extremes, which would show any saturation."""
    limits, rng = np.iinfo(dtype), np.random.default_rng(shape)
    return (
        rng.integers(3 * limits.min - 200, 2 * limits.max, shape).clip(limits.min, limits.max).astype(dtype)
    )


def centred(node, zero):
    return sub(cast(node, dtype=int32), cast(zero, dtype=int32))


def with_dot(inputs, y, dot):
    y = use_dots(trace(inputs, {"y": y}), [dot]).outputs["y"]
    return y, any(node.attributes.get("dot") is dot for node in ancestors([y]))


@on_dot_targets
@on_integer_dots
@pytest.mark.parametrize(("dtype", "depth"), [("uint8", 131), ("int8", 64)])
def test_integer_products_are_exact(target, dot, dtype, depth):
    inputs = x, zero = tensor("x", "m", depth, dtype=dtype), tensor("zero", dtype=dtype)
    w = stored("int8", depth, 70)
    y, used = with_dot(inputs, matmul(centred(x, zero), cast(constant(w), dtype=int32)), dot)
    cases = [[stored(dtype, m, depth), np.array(m + 100, dtype)] for m in (1, 7, 20)]
    check(inputs, y, lambda a, z: (a.astype(int) - z) @ w, cases, target, tolerance=0)
    assert used


@pytest.mark.parametrize(
    ("zero", "depth", "largest", "suits"),
    [
        (0, 80, 127, True),
        (128, 300, 90, True),
        (128, 300, 127, False),
        (128, 80, 64, True),
        (128, 80, 90, False),
    ],
)
def test_int16_accumulation_is_not_chosen_where_many_would_fail(zero, depth, largest, suits):
    x, w = tensor("x", 7, depth, dtype="uint8"), stored("int8", depth, 70).clip(-largest, largest)
    y = matmul(centred(x, constant(np.uint8(zero))), cast(constant(w), dtype=int32))
    assert with_dot([x], y, BYTE_PAIRS)[1] == suits


@pytest.mark.parametrize(("dot", "channels", "stride"), [(INT16_PAIRS, 3, 2), (MIXED_BYTES, 1, 4)], ids=repr)
def test_thin_lines_are_packed_into_whole_lanes(dot, channels, stride):
    x, w = tensor("x", 2, 7, "w", channels, dtype="uint8"), stored("int8", 3, 5, channels, 20)
    geometry = (stride, 1, (2, 1))
    left, windows = centred(x, constant(np.uint8(77))), windows_for(x.shape, (3, 5), *geometry)
    y, _ = with_dot([x], conv(left, cast(constant(w), dtype=int32), windows=windows, groups=1), dot)
    product = next(node for node in ancestors([y]) if node.op is conv)
    assert product.inputs[1].shape[1:3] == (-(-5 * channels // dot.length), dot.length)
    cases = [[stored("uint8", 2, 7, width, channels)] for width in (1, 2, 13, 14, 15, 16)]
    check([x], y, lambda a: convolve(a - 77.0, w, 1, *geometry), cases, host_target(), tolerance=0)


@on_integer_dots
def test_weights_too_wide_for_a_byte_are_left_to_16_bits(dot):
    x, w = tensor("x", 3, 80, dtype="uint8"), stored("uint8", 80, 70)
    y, used = with_dot([x], matmul(cast(x, dtype=int32), centred(constant(w), constant(np.uint8(3)))), dot)
    check([x], y, lambda a: a @ (w.astype(int) - 3), [[stored("uint8", 3, 80)]], host_target(), tolerance=0)
    assert used == (dot is INT16_PAIRS)


@on_dot_targets
@on_integer_dots
@pytest.mark.parametrize("channels", [3, 20])
def test_a_dequantised_convolution_pads_with_its_zero_point(target, dot, channels):
    x, w, scales = (
        tensor("x", 1, 6, 7, channels, dtype="uint8"),
        stored("int8", 170, channels, 3, 3),
        normal(170, 1, 1, 1),
    )
    left = mul(cast(centred(x, constant(np.uint8(77))), dtype=float32), constant(np.float32(0.5)))
    right = mul(cast(cast(constant(w), dtype=int32), dtype=float32), constant(scales))
    geometry = (1, 1, (1, 1))
    y = conv(
        left, transpose(right, order=(2, 3, 1, 0)), windows=windows_for(x.shape, (3, 3), *geometry), groups=1
    )
    y, used = with_dot([x], y, dot)

    def oracle(a):
        return convolve((a - 77.0) / 2, (w * scales).transpose(2, 3, 1, 0), 1, *geometry)

    check([x], y, oracle, [[stored("uint8", *x.shape)]], target)
    assert used


@pytest.mark.parametrize("channels", [20, 500])
def test_a_depthwise_convolution_sums_exactly_and_requantises_without_dividing(channels):
    x, w = tensor("x", 1, 5, 6, channels, dtype="uint8"), stored("int8", 3, 3, 1, channels)
    scales, geometry = 2.0 ** -(np.arange(channels, dtype=np.float32) % 3 + 8), (1, 1, (1, 1))
    real = conv(
        dequantize(x, constant(np.float32(0.5)), constant(np.uint8(77))),
        dequantize(constant(w), constant(scales), None),
        windows=windows_for(x.shape, (3, 3), *geometry),
        groups=channels,
    )
    y = saturate(div(real, constant(np.float32(0.25))), constant(np.uint8(101)), uint8)

    def oracle(a):
        return (np.rint(convolve(a - 77.0, w, channels, *geometry) * scales * 2) + 101).clip(0, 255)

    names = check([x], y, oracle, [[stored("uint8", *x.shape)]], host_target(), tolerance=0)
    assert names[-1].startswith("depthwise_multiply_add")


def test_small_quantised_weights_are_not_folded_to_floats():
    x, w = tensor("x", 5, 16, dtype="uint8"), stored("int8", 16, 8)
    y = matmul(
        dequantize(x, constant(np.float32(2)), None), dequantize(constant(w), constant(normal(8)), None)
    )
    graph = optimise(trace([x], {"y": y}), backend_for(resolve_target("x86-64")), Observer())
    assert any(node.attributes.get("dot") for node in graph.nodes)
    check([x], y, lambda a: 2.0 * a @ (w * normal(8)), [[stored("uint8", 5, 16)]], host_target())


@pytest.mark.parametrize(("name", "dtype"), [("x86-64:znver4", "int8"), ("aarch64:cortex-a76", "uint8")])
def test_bytes_of_the_wrong_sign_are_stored_once_in_the_right_one(name, dtype):
    x, w = tensor("x", 7, 64, dtype=dtype), cast(constant(stored("int8", 64, 64)), dtype=int32)
    first = cast(matmul(cast(x, dtype=int32), w), dtype=x.dtype)
    y = add(matmul(cast(first, dtype=int32), w), cast(first, dtype=int32))
    target = resolve_target(name)
    program = program_of([x], y, target=target)
    assert len(program.calls) == 3
    a, weights = stored(dtype, 7, 64), stored("int8", 64, 64).astype(int)
    between = (a @ weights).astype(dtype)
    np.testing.assert_array_equal(
        run_program(program, [[a]], host_target())[0][0], between @ weights + between
    )


@on_dot_targets
def test_bfloat16_rounds_the_operands_and_sums_in_float32(target):
    def rounded(array):
        return array.astype(ml_dtypes.bfloat16).astype(np.float64)

    x, w = tensor("x", "m", 67), normal(67, 35)
    y, used = with_dot([x], matmul(x, constant(w)), BFLOAT16_PAIRS)
    check([x], y, lambda a: rounded(a) @ rounded(w), [[normal(13, 67)]], target)
    assert used


@pytest.mark.parametrize(
    ("name", "quantised", "instruction"),
    [
        ("x86-64", True, r"\bpmaddwd"),
        ("x86-64-v3", True, r"vpmaddubsw.*%ymm"),
        ("x86-64-v4", True, r"vpmaddubsw.*%zmm"),
        ("x86-64:alderlake", True, r"\{vex\}\s+vpdpbusd.*%ymm"),
        ("x86-64:znver4", True, r"vpdpbusd.*%zmm"),
        ("x86-64:znver4", False, r"vdpbf16ps.*%zmm"),
        ("x86-64-v4", False, r"vfmadd\d+ps.*%zmm"),
        ("aarch64:cortex-a76", True, r"sdot\s.*\.4b\[\d\]"),
        ("aarch64", False, r"fmla\s.*\.s\[\d\]"),
    ],
)
def test_each_cpu_gets_its_best_instruction(name, quantised, instruction):
    target = replace(resolve_target(name), precision="bf16")
    x = tensor("x", 56, 256, dtype="uint8" if quantised else "float32")
    w = constant(stored("int8", 256, 192) if quantised else normal(256, 192))
    y = matmul(cast(x, dtype=int32), cast(w, dtype=int32)) if quantised else matmul(x, w)
    kernel = program_of([x], y, target=target).calls[-1].kernel
    assert len(re.findall(instruction, assembly_of(kernel, target))) >= 20


@pytest.mark.parametrize("name", ["x86-64:znver4", "aarch64:neoverse-n1"])
def test_an_epilogue_with_many_constants_does_not_push_the_sums_out_of_registers(name):
    def requantised(real, scale):
        return saturate(div(real, constant(np.float32(scale))), constant(np.uint8(120)), uint8)

    def real(q, scale):
        return dequantize(q, constant(np.float32(scale)), constant(np.uint8(3)))

    inputs = x, other = tensor("x", 196, 64, dtype="uint8"), tensor("other", 196, 256, dtype="uint8")
    w = dequantize(constant(stored("int8", 64, 256)), constant(normal(256)), None)
    y = requantised(add(real(requantised(matmul(real(x, 0.1), w), 7), 0.3), real(other, 0.2)), 0.4)
    target = resolve_target(name)
    text = assembly_of(program_of(inputs, y, target=target).calls[-1].kernel, target)
    loops = [
        block for block in re.split(r"\n\.LBB|\s(?:j\w+|b\.\w+)\s", text) if re.search("dpbusd|sdot", block)
    ]
    assert loops and not any(re.search(r"%rsp|\[sp", loop) for loop in loops)
