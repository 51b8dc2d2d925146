"""The profiler's probes of the machine's limits, as contestants in a race."""

from benchmarks.engines import Run


def load_fma(threads: int) -> Run:
    """A run does nothing but multiply and add, and returns how many operations it did."""
    from tensmith.profiling.limits import open_fma_probe  # the rivals' processes import this module too

    return open_fma_probe(threads).run


def load_read(threads: int) -> Run:
    """A run streams through memory, and returns how many bytes it read."""
    from tensmith.profiling.limits import open_read_probe

    return open_read_probe(threads).run
