"""Reductions, choices and math functions, for use inside `compute`."""

from collections.abc import Callable, Sequence

from tensmith.base.errors import ModelError
from tensmith.ir.expr import size as sizes
from tensmith.ir.expr.formula import Combiner, Reduce, combine, when
from tensmith.ir.expr.scalar import primitive
from tensmith.te.scalars import NUMBERS, Scalar, ScalarLike, SizeLike, extent_of, size_in, unify


class ReduceAxis(Scalar):
    def __init__(self, extent: sizes.Size, name: str) -> None:
        self.index, self.extent = sizes.variable(name, extent), extent
        super().__init__(self.index)


def reduce_axis(extent: SizeLike, name: str = "k") -> Scalar:
    """An index from 0 up to `extent`, for a reduction to run over."""
    return ReduceAxis(extent_of(extent), str(name))


def _reduction(combiner: Combiner, doc: str) -> Callable[..., Scalar]:
    def reduce(term: ScalarLike, axis: Scalar | Sequence[Scalar]) -> Scalar:
        given = list(axis) if isinstance(axis, Sequence) else [axis]
        axes = [each for each in given if isinstance(each, ReduceAxis)]
        if not axes or len({each.index for each in axes}) < len(given):
            raise ModelError(
                f"te.{combiner} needs one or more distinct axes from te.reduce_axis, not {axis!r}"
            )
        (body,) = unify(f"te.{combiner}", NUMBERS, term)
        return Scalar(Reduce(combiner, tuple(x.index for x in axes), tuple(x.extent for x in axes), body))

    reduce.__name__, reduce.__qualname__, reduce.__doc__ = combiner, combiner, doc
    return reduce


sum = _reduction("sum", "The sum of `term` over `axis`, which is one axis or several.")
prod = _reduction("prod", "The product of `term` over `axis`.")
max = _reduction("max", "The largest `term` over `axis`, or NaN if any is.")
min = _reduction("min", "The smallest `term` over `axis`, or NaN if any is.")


def where(condition: Scalar | bool, then: ScalarLike, otherwise: ScalarLike) -> Scalar:
    """`then` where `condition` holds. The branch that is not taken may index out of range."""
    (test,) = unify("the condition of te.where", ("bool",), condition)
    return Scalar(when(test, *unify("te.where", (*NUMBERS, "bool"), then, otherwise)))


def maximum(a: ScalarLike, b: ScalarLike) -> Scalar:
    """The larger, or NaN if either is."""
    return _extreme("max", a, b)


def minimum(a: ScalarLike, b: ScalarLike) -> Scalar:
    """The smaller, or NaN if either is."""
    return _extreme("min", a, b)


def _extreme(combiner: Combiner, a: ScalarLike, b: ScalarLike) -> Scalar:
    x, y = size_in(a), size_in(b)
    if x is not None and y is not None:
        return Scalar(sizes.maximum(x, y) if combiner == "max" else sizes.minimum(x, y))
    return Scalar(combine(combiner, *unify(f"te.{combiner}imum", NUMBERS, a, b)))


def _math(name: str) -> Callable[[ScalarLike], Scalar]:
    def apply(x: ScalarLike) -> Scalar:
        return Scalar(primitive(name, *unify(f"te.{name}", ("float",), x)))

    apply.__name__, apply.__qualname__, apply.__doc__ = name, name, f"`{name}` of a floating-point scalar."
    return apply


ceil, floor, sqrt = map(_math, ("ceil", "floor", "sqrt"))
exp, log, erf, sigmoid = map(_math, ("exp", "log", "erf", "sigmoid"))
sin, cos, tanh = map(_math, ("sin", "cos", "tanh"))
