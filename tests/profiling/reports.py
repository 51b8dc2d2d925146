"""Reports made from plain data, whose figures can be worked out by hand."""

from types import SimpleNamespace

from tensmith.profiling.records import Machine
from tensmith.profiling.summary import summarise
from tensmith.runtime.trace import TracedBuffer, TracedCall

MACHINE = Machine("Test CPU", threads=2, peak_gflops=100.0, bandwidth_gbps=10.0)
SHAPES = ((4, 8), (4, 8))
HOSTILE = (
    '</script><img src=x onerror="window.hacked=1">',
    "=HYPERLINK(1)",
    "' onmouseover='window.hacked=1",
    "\x1b[31mred\r\n=1+1 \ud800 &amp; 層",
)


def run(steps, gap_us=10, buffers=()):
    """Each step is `(index, name, nodes, microseconds)`. The worker is busy for the first half of each."""
    clock, calls = 5_000_000, []
    for index, name, nodes, duration_us in steps:
        start = clock + 1000 * gap_us
        clock = start + 1000 * duration_us
        busy = (0, start, clock), (1, start, (start + clock) // 2)
        dtypes = ("float32", "float32")
        calls.append(
            TracedCall(index, name, name, nodes, SHAPES, dtypes, 5_000_000, 200_000, start, clock, busy)
        )
    return SimpleNamespace(start_ns=5_000_000, end_ns=clock, calls=calls, buffers=buffers)


def report_of(steps, name="sample", metrics=None, buffers=()):
    return summarise(name, MACHINE, [run(steps, buffers=buffers)], metrics or {})


def sample():
    """1,000 us: a relu of 100, a matmul of 2 x 400, another relu of 60, and four gaps of 10."""
    matmul = 1, "matmul", ("dense", "bias"), 400
    steps = [(0, "relu", ("first",), 100), matmul, matmul, (2, "relu", ("last",), 60)]
    buffers = [
        TracedBuffer("%1", "float32", (4, 8), 0, 128, 0, 2),
        TracedBuffer("%2", "float32", (8, 8), 128, 256, 2, 3),
    ]
    metrics = {(index, SHAPES): {"cycles": amount} for index, amount in enumerate((900.0, 8000.0, 10000.0))}
    return report_of(steps, metrics=metrics, buffers=buffers)


def hostile():
    """Every name that a model or a collector chooses holds something that must stay text."""
    steps = [(index, name, (name, f"{name}2"), 100) for index, name in enumerate(HOSTILE)]
    metrics = {(0, SHAPES): dict.fromkeys(HOSTILE, 1.0)}
    buffers = [TracedBuffer(HOSTILE[0], HOSTILE[0], (1,), 0, 4, 0, 1)]
    return report_of(steps, HOSTILE[0], metrics, buffers)
