"""What it means for a compiled operator to agree with eager mode."""

from contextlib import suppress
from functools import cache

import torch
from torch.utils._pytree import tree_leaves

# Their results hold whatever the memory did.
UNINITIALISED = {
    *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
}
# PyTorch does not say which of several equal elements these name. The number is the place of `dim`.
FREE_WITH_TIES = {"topk": 2, "kthvalue": 2, "mode": 1, "sort": 1, "argsort": 1}


def assert_agrees(op, batch, got, expected, in_float64):
    """Each is a list of the samples' results, and then their inputs afterwards."""
    exact = cache(in_float64)
    torch.testing.assert_close(*(dense(x[1]) for x in (got, expected)), equal_nan=True)
    for number, (sample, ours, theirs) in enumerate(zip(batch, got[0], expected[0], strict=True)):
        ours, theirs = leaves(ours), leaves(theirs)
        assert len(ours) == len(theirs), f"{len(ours)} results, where eager mode gives {len(theirs)}"
        for place, (a, b) in enumerate(zip(ours, theirs)):
            if not torch.is_tensor(b):
                assert a == b or (a != a and b != b), f"{a} is not {b}"
                continue
            assert (a.dtype, a.shape) == (b.dtype, b.shape), f"{a.dtype}{a.shape} is not {b.dtype}{b.shape}"
            if op.name in FREE_WITH_TIES and place == len(ours) - 1:
                assert_same_elements(op, sample, a, b)
            elif op.name not in UNINITIALISED:
                assert_close(a, b, lambda number=number, place=place: leaves(exact()[0][number])[place])


def leaves(results):
    return dense(tree_leaves(tuple(results) if isinstance(results, tuple) else results))


def dense(values):
    return [x.to_dense() if torch.is_tensor(x) else x for x in values]


def assert_close(ours, theirs, exact):
    """Within PyTorch's own tolerance for the type, or else about as near to the float64 result as eager is.

    Sums in another order, and 16-bit arithmetic that rounds less often, differ by more than that tolerance.
    """
    try:
        torch.testing.assert_close(ours, theirs, equal_nan=True)
    except AssertionError:
        if ours.is_floating_point() or ours.is_complex():
            with suppress(RuntimeError):  # eager mode may refuse the mixture of types
                if is_as_accurate(ours, theirs, exact()):
                    return
        raise


def is_as_accurate(ours, theirs, exact):
    """Its largest error is at most four times eager's, or four roundings of the largest element."""
    rounding, finite = torch.finfo(ours.dtype).eps, theirs.isfinite()
    if exact.shape != ours.shape or not torch.allclose(ours[~finite], theirs[~finite], equal_nan=True):
        return False
    exact = exact[finite].to(torch.complex128)
    own, eager = ((x[finite].to(torch.complex128) - exact).abs().max() for x in (ours, theirs))
    return bool(own <= 4 * max(eager, rounding * exact.abs().max()))


def assert_same_elements(op, sample, ours, theirs):
    """Positions may differ, if they are distinct and equal elements lie at them."""
    args, kwargs = sample
    if kwargs.get("stable") or args[0].ndim == 0:
        torch.testing.assert_close(ours, theirs)
        return
    x, place = args[0], FREE_WITH_TIES[op.name]
    dim = args[place] if place < len(args) else kwargs.get("dim", -1)
    ours, theirs = (each if each.ndim == x.ndim else each.unsqueeze(dim) for each in (ours, theirs))
    torch.testing.assert_close(x.gather(dim, ours), x.gather(dim, theirs), rtol=0, atol=0, equal_nan=True)
    assert ours.sort(dim).values.diff(dim=dim).all(), "a position is repeated"
