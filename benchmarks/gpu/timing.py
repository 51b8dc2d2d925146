"""Times calls with a pair of events on the GPU's default stream, which is also PyTorch's."""

import statistics
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing

from tensmith.runtime.cuda.gpu import Gpu, call
from tensmith.runtime.cuda.tensors import DEFAULT_STREAM


def latencies_ms(runs: Mapping[str, Callable[[], object]], rounds: int, calls: int) -> dict[str, float]:
    """The median from a call on an idle GPU to its result being ready there. The contenders take turns."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    with closing(Gpu(0)) as gpu, gpu, ExitStack() as stack:
        start, end = (call("cuEventCreate", 0) for _ in range(2))
        for event in (start, end):
            stack.callback(call, "cuEventDestroy", event)
        for _ in range(rounds):
            for name, run in runs.items():
                for _ in range(calls):
                    call("cuCtxSynchronize")
                    call("cuEventRecord", start, DEFAULT_STREAM)
                    run()  # Tensmith has a stream of its own, but has waited for it when it returns
                    call("cuEventRecord", end, DEFAULT_STREAM)
                    call("cuEventSynchronize", end)
                    times[name].append(float(call("cuEventElapsedTime", start, end)))
    return {name: statistics.median(each) for name, each in times.items()}
