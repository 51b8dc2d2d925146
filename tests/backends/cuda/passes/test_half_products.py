from tensmith.base.dtypes import bfloat16, float16, float32
from tensmith.ir.graph.node import constant
from tensmith.ops.elementwise import add, tanh
from tensmith.ops.movement import reshape, transpose
from tensmith.ops.products import matmul
from tests.backends.cuda.kernels.compiled import gpu_target
from tests.compiler.harness import normal, program_of, tensor


def buffer_types(inputs, *outputs, fast=True):
    calls = program_of(inputs, *outputs, target=gpu_target(fast=fast)).calls
    return [[buffer.dtype for buffer in call.buffers] for call in calls]


def layer(x, columns=24):
    return matmul(x, constant(normal(x.shape[-1], columns)))


def test_exact_rounds_nothing():
    x = tensor("x", 8, 16)
    assert buffer_types([x], layer(tanh(layer(x))), fast=False) == [[float32] * 3] * 2


def test_an_activation_that_only_products_read_is_stored_once_in_16_bits():
    x = tensor("x", 8, 16)
    hidden = reshape(tanh(layer(x)), shape=(16, 12))
    found = buffer_types([x], layer(hidden), layer(hidden, 8))
    assert found == [[bfloat16, float32, bfloat16], *[[bfloat16, bfloat16, float32]] * 2]


def test_a_residual_stays_in_float32_and_costs_no_kernel():
    x = tensor("x", 8, 16)
    hidden = tanh(layer(x))
    first, second = buffer_types([x], add(layer(hidden), hidden))
    assert first[-1] is float32 and second.count(bfloat16) == 1


def test_a_large_product_rounds_its_inputs_first():
    a, b = tensor("a", 2048, 2048), tensor("b", 2048, 2048)
    found = buffer_types([a, b], matmul(a, transpose(b, order=(1, 0))))
    assert found == [[float32, bfloat16], [float32, bfloat16], [bfloat16, bfloat16, float32]]


def test_a_float16_model_is_never_widened_or_rounded_to_bfloat16():
    x = tensor("x", 8, 16, dtype="float16")
    y = matmul(matmul(x, constant(normal(16, 8), float16)), constant(normal(8, 4000), float16))
    assert buffer_types([x], y) == buffer_types([x], y, fast=False) == [[float16] * 3] * 2
