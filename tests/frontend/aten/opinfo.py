"""Runs PyTorch's own samples of its operators through `torch.compile`, and compares with eager mode.

    python -m tests.frontend.aten.opinfo [--dtypes float32] [--samples 8] [--journal FILE] [NAME ...]

A journal keeps each operator's outcome as it arrives. Given one again, a run skips what was right in it.
"""

import argparse
import json
import os
import random
import sys
import warnings
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch._dynamo.utils import counters
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_unflatten

from tensmith.dynamo.fallback import FallbackWarning
from tests.frontend.aten.agreement import assert_agrees

DTYPES = ("float32", "int64", "bool", "bfloat16")
FEWEST_COMPILED = 530  # in float32
BATCH = 12  # samples in one compiled function
# From best to worst. An operator has the worst outcome of its samples.
OUTCOMES = {
    "compiled": "right, with no fallback",
    "fallback": "right, but PyTorch ran some of it, with a warning",
    "untraced": "right, but Dynamo broke the graph at it",
    "unfit": "aot_eager fails too",
    "error": "raises an error",
    "wrong": "silently wrong",
}
# As with `fullgraph=True`, Dynamo then traces operators whose sizes or numbers come from data.
CAPTURE_ALL = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}
FAILURES = ("error", "wrong")


@dataclass
class Result:
    name: str
    dtype: str
    outcome: str
    samples: int  # that were run
    available: int
    detail: str = ""


def copied(tensors):
    """With their layouts, and the storage around them."""
    return [
        x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
        if x.layout is torch.strided
        else x.clone()
        for x in tensors
    ]


def as_function(op, batch):
    """A function of the batch's tensors alone, and those tensors."""
    leaves, layout = tree_flatten(batch)
    places = [place for place, leaf in enumerate(leaves) if torch.is_tensor(leaf)]
    call = op.op
    if getattr(call, "__code__", None) and "wrapper_set_seed" in call.__code__.co_names:
        call = unseeded(call)

    def function(*tensors):
        filled = list(leaves)
        for place, tensor in zip(places, tensors):
            filled[place] = tensor
        return [call(*args, **kwargs) for args, kwargs in tree_unflatten(filled, layout)]

    return function, [leaves[place] for place in places]


def unseeded(call):
    """PyTorch's tests seed inside the call, where Dynamo cannot trace. Here the seed is set before it."""
    names = {**call.__globals__, "wrapper_set_seed": lambda op, *args, **kwargs: op(*args, **kwargs)}
    copy = type(call)(call.__code__, names, call.__name__, call.__defaults__, call.__closure__)
    copy.__kwdefaults__ = call.__kwdefaults__
    return copy


def outcome_of(function, tensors):
    """The results, and the inputs as the call left them."""
    torch.manual_seed(0)
    own = copied(tensors)
    return function(*own), own


def attempt(op, batch, backend):
    """The outcome, and what explains it."""
    function, tensors = as_function(op, batch)
    expected = outcome_of(function, tensors)
    torch.compiler.reset()
    counters.clear()
    with warnings.catch_warnings(record=True) as caught, torch._dynamo.config.patch(CAPTURE_ALL):
        warnings.simplefilter("always", FallbackWarning)
        try:
            got = outcome_of(torch.compile(function, backend=backend, dynamic=False), tensors)
        except Exception as error:
            return "error", f"{type(error).__name__}: {error}"[:400]
    try:
        assert_agrees(op, batch, got, expected, lambda: in_float64(function, tensors))
    except AssertionError as error:
        return "wrong", " ".join(str(error).split())[:400]
    if counters["graph_break"] or not counters["frames"]["ok"]:
        return "untraced", next(iter(counters["graph_break"]), "").partition("\n")[0]
    left = [str(each.message).partition(": ")[2] for each in caught if each.category is FallbackWarning]
    return ("fallback", left[0][:400]) if left else ("compiled", "")


def in_float64(function, tensors):
    return outcome_of(function, [x.double() if x.is_floating_point() else x for x in tensors])


def judge(op, batch):
    """A failure is narrowed to one sample, and counts if `aot_eager` gets that right."""
    outcome, detail = attempt(op, batch, "tensmith")
    if outcome not in FAILURES:
        return outcome, detail
    if len(batch) == 1:
        reference, why = attempt(op, batch, "aot_eager")
        detail = f"{detail} for {describe(batch[0])}"
        return (
            ("unfit", f"{reference}: {why}; here {outcome}") if reference in FAILURES else (outcome, detail)
        )
    parts = []
    for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
        parts.append(judge(op, half))
        if parts[-1][0] in ("unfit", *FAILURES):
            return parts[-1]
    return ("unfit", detail) if attempt(op, batch, "aot_eager")[0] in FAILURES else (outcome, detail)


def describe(sample):
    leaves, layout = tree_flatten(sample)
    brief = [f"{x.dtype}{list(x.shape)}" if torch.is_tensor(x) else x for x in leaves]
    return str(tree_unflatten(brief, layout))[:300]


def runs_in_eager(op, sample):
    try:
        outcome_of(*as_function(op, [sample]))
    except Exception:
        return False
    return True


def check(op, dtype, most=None, seed=0):
    """With `most` of the operator's samples, drawn at random. None if eager mode runs none of them."""
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(seed)
        samples = [((s.input, *s.args), s.kwargs) for s in op.sample_inputs("cpu", getattr(torch, dtype))]
        chosen = random.Random(f"{op.full_name} {seed}").sample(
            samples, min(most or len(samples), len(samples))
        )
        if not (chosen := [sample for sample in chosen if runs_in_eager(op, sample)]):
            return None
        verdicts = [judge(op, chosen[start : start + BATCH]) for start in range(0, len(chosen), BATCH)]
    outcome, detail = max(verdicts, key=lambda verdict: list(OUTCOMES).index(verdict[0]))
    return Result(op.full_name, dtype, outcome, len(chosen), len(samples), detail)


def operators(dtype):
    return [op for op in op_db if getattr(torch, dtype) in op.supported_dtypes("cpu")]


def summarise(results):
    for dtype in DTYPES:
        if own := [result for result in results if result.dtype == dtype]:
            counts = Counter(result.outcome for result in own)
            run, available = sum(r.samples for r in own), sum(r.available for r in own)
            print(f"{dtype}: {len(own)} operators, {run} of their {available} samples")
            for outcome, meaning in OUTCOMES.items():
                print(f"{counts[outcome]:6} {meaning}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="only these operators")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES, choices=DTYPES)
    parser.add_argument("--samples", type=int, default=BATCH, help="the most for one operator, or 0 for all")
    parser.add_argument("--every", type=int, default=1, help="take one operator in this many")
    parser.add_argument(
        "--seed", type=int, default=0, help="chooses the samples, and the operators of --every"
    )
    parser.add_argument("--journal", type=Path)
    parser.add_argument(
        "--again", nargs="+", default=FAILURES, choices=OUTCOMES, help="outcomes to run again"
    )
    options = parser.parse_args()
    os.environ["TENSMITH_CACHE_MB"] = "0"
    torch.set_num_threads(1)
    torch._logging.set_logs(all=50)
    lines = options.journal.read_text().splitlines() if options.journal and options.journal.exists() else []
    known = {(result.name, result.dtype): result for result in (Result(**json.loads(line)) for line in lines)}
    cases = [(op, dtype) for dtype in options.dtypes for op in operators(dtype)]
    cases = [case for case in cases if not options.names or case[0].full_name in options.names]
    results = []
    for op, dtype in cases[options.seed % options.every :: options.every]:
        result = known.get((op.full_name, dtype))
        if result is None or result.outcome in options.again or options.names:
            if not (result := check(op, dtype, options.samples, options.seed)):
                continue
            if options.journal:
                with options.journal.open("a") as journal:
                    print(json.dumps(asdict(result)), file=journal)
            if result.outcome != "compiled":
                print(f"{result.outcome}: {result.name} in {dtype}: {result.detail}", flush=True)
        results.append(result)
    summarise(results)
    is_whole = "float32" in options.dtypes and options.every == 1 and not options.names
    if is_whole and sum((r.dtype, r.outcome) == ("float32", "compiled") for r in results) < FEWEST_COMPILED:
        return f"fewer than {FEWEST_COMPILED} operators compile in float32"
    return int(not results or any(result.outcome in FAILURES for result in results))


if __name__ == "__main__":
    sys.exit(main())
