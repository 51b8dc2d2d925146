import os
import subprocess
import sys

import pytest

SOURCE = """if True:
    import os, sys, tensmith.backends.llvm.optimiser, tensmith.compiler.pipeline
    assert "torch" not in sys.modules  # the other tests import it first
    cpus = os.sched_getaffinity(0)
    import torch
    assert len(os.sched_getaffinity(0)) < len(cpus) == len(tensmith.base.os.process_cpus())

    x, workers = torch.arange(500_000.0), lambda: tensmith.live_resources().get("threads", 0)
    expected, run = x.numpy() * 2, torch.compile(lambda x: x * 2, backend="tensmith", options={"threads": 2})
    torch.set_num_threads(2)
    assert (run(x).numpy() == expected).all() and workers() == 0
    if (child := os.fork()) == 0:  # where OpenMP's threads are gone
        os._exit(0 if (run(x).numpy() == expected).all() and workers() == 1 else 1)
    assert os.waitpid(child, 0)[1] == 0
    torch.set_num_threads(1)
    assert (run(x).numpy() == expected).all() and workers() == 1
"""


@pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs two of Linux's CPUs"
)
def test_regions_borrow_the_threads_that_openmp_has_bound():
    environment = os.environ | {"OMP_PROC_BIND": "close", "OMP_PLACES": "threads"}
    subprocess.run([sys.executable, "-c", SOURCE], env=environment, check=True, timeout=240)
