"""Operators that work element by element, with broadcasting."""

from collections.abc import Callable

from tensmith.base.dtypes import DType, boolean
from tensmith.ir.expr import scalar
from tensmith.ir.expr.formula import Fail, Formula, Tensor, combine, compute, when
from tensmith.ir.expr.scalar import Expr, primitive, select
from tensmith.ir.graph.node import Op, require
from tensmith.ops.broadcasting import broadcast_index, broadcast_shapes

FLOATS = ("float",)
INTEGERS = ("int", "uint")
NUMBERS = (*FLOATS, *INTEGERS)
LOGICAL = ("bool",)
ANY = (*NUMBERS, *LOGICAL)


def _broadcast(dtype: DType, operands: tuple[Tensor, ...], element: Callable[..., Expr]) -> Formula:
    shape = broadcast_shapes(*(operand.shape for operand in operands))
    return compute(
        dtype, shape, lambda *i: element(*(x[broadcast_index(i, shape, x.shape)] for x in operands))
    )


def elementwise(
    name: str, kinds: tuple[str, ...], element: Callable[..., Expr], result: DType | None = None
) -> Op:
    """An operator on operands of one type, of these kinds. Its attributes are passed on to `element`."""

    def define(*operands: Tensor, **attributes: object) -> Formula:
        dtype = operands[0].dtype
        require(all(operand.dtype is dtype for operand in operands), "the operands' types differ")
        require(dtype.kind in kinds, f"{dtype} is not a valid type for it")
        return _broadcast(result or dtype, operands, lambda *values: element(*values, **attributes))

    return Op(name, define, elementwise=True)


def _math(name: str) -> Op:
    return elementwise(name, FLOATS, lambda *operands: primitive(name, *operands))


def divide(a: Expr, b: Expr) -> Expr:
    if a.dtype.is_float:
        return a / b
    # The CPU traps on a zero divisor, and on the lowest integer over -1.
    zero = scalar.equal(b, 0)
    if a.dtype.kind == "uint":
        quotient = a / select(zero, 1, b)
    else:
        negates = scalar.equal(b, -1)
        quotient = select(negates, -a, a / select(zero | negates, 1, b))
    return when(~zero, quotient, Fail(a.dtype, "integer division by zero"))


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    """By squaring. Only the powers of 0, 1 and -1 fit beyond six bits of exponent, and those repeat."""
    beyond = (exponent < 0) | (exponent > 63)
    bits = select(beyond, (exponent & 1) + 62, exponent)
    result, square = scalar.expr(1, base.dtype), base
    for bit in range(6):
        result *= select(scalar.equal(bits & (1 << bit), 0), 1, square)
        square *= square
    return select((exponent < 0) & scalar.not_equal(abs(base), 1), 0, result)


def _where(condition: Tensor, a: Tensor, b: Tensor) -> Formula:
    require(condition.dtype is boolean, "the condition must be bool")
    require(a.dtype is b.dtype, "the branches' types differ")
    return _broadcast(a.dtype, (condition, a, b), select)


def _cast(x: Tensor, *, dtype: DType) -> Formula:
    return compute(dtype, x.shape, lambda *i: x[i])


add = elementwise("add", NUMBERS, lambda a, b: a + b)
sub = elementwise("sub", NUMBERS, lambda a, b: a - b)
mul = elementwise("mul", NUMBERS, lambda a, b: a * b)
div = elementwise("div", NUMBERS, divide)
neg = elementwise("neg", NUMBERS, lambda x: -x)
absolute = elementwise("absolute", NUMBERS, abs)
maximum = elementwise("maximum", NUMBERS, lambda a, b: combine("max", a, b))
minimum = elementwise("minimum", NUMBERS, lambda a, b: combine("min", a, b))

sqrt = _math("sqrt")
floor = _math("floor")
ceil = _math("ceil")
round_ = _math("round")
exp = _math("exp")
exp_of_nonpositive = _math("exp_of_nonpositive")
log = _math("log")
log2 = _math("log2")
log10 = _math("log10")
tanh = _math("tanh")
sigmoid = _math("sigmoid")
erf = _math("erf")
gelu = _math("gelu")
sin = _math("sin")
cos = _math("cos")
power = _math("pow")
integer_power = elementwise("integer_power", INTEGERS, _integer_power)

equal = elementwise("equal", ANY, scalar.equal, boolean)
less = elementwise("less", NUMBERS, lambda a, b: a < b, boolean)
less_equal = elementwise("less_equal", NUMBERS, lambda a, b: a <= b, boolean)
is_nan = elementwise("is_nan", FLOATS, lambda x: scalar.not_equal(x, x), boolean)
logical_and = elementwise("logical_and", LOGICAL, lambda a, b: a & b)
logical_or = elementwise("logical_or", LOGICAL, lambda a, b: a | b)
logical_xor = elementwise("logical_xor", LOGICAL, lambda a, b: a ^ b)
logical_not = elementwise("logical_not", LOGICAL, lambda x: ~x)
bitwise_and = elementwise("bitwise_and", INTEGERS, lambda a, b: a & b)
bitwise_or = elementwise("bitwise_or", INTEGERS, lambda a, b: a | b)
bitwise_xor = elementwise("bitwise_xor", INTEGERS, lambda a, b: a ^ b)
bitwise_not = elementwise("bitwise_not", INTEGERS, lambda x: ~x)

where = Op("where", _where, elementwise=True)
cast = Op("cast", _cast, elementwise=True)
