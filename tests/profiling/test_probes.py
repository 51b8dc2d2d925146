"""The probes must really do the work that they claim, or every share of a limit is wrong."""

import io

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tensmith.base.host import host_target
from tensmith.base.target import LEVELS
from tensmith.profiling.probes import FMA_STEPS, READ_TASK_FLOATS, fma_floats, fma_probe, read_probe
from tensmith.runtime.executable import Executable

TARGETS = [host_target(), LEVELS[host_target().architecture]]


@pytest.mark.parametrize("target", TARGETS)
def test_the_fma_probe_takes_every_step_of_every_chain(target):
    lanes = target.vector_bytes // 4
    x = np.random.default_rng(0).integers(1, 9, (3, fma_floats(target) // lanes, lanes)).astype(np.float32)
    x[:, 0] = 1  # the scale; the next vector is the shift
    with Executable(io.BytesIO(fma_probe(target)), 2) as probe:
        [y] = probe.run({"x": x.reshape(3, -1)})
    assert_allclose(y, (x + FMA_STEPS * x[:, 1:2]).sum(axis=1), rtol=1e-7)


@pytest.mark.parametrize("target", TARGETS)
def test_the_read_probe_reads_every_element_once(target):
    x = np.random.default_rng(0).integers(1, 9, (3, READ_TASK_FLOATS)).astype(np.float32)
    with Executable(io.BytesIO(read_probe(target)), 2) as probe:
        [y] = probe.run({"x": x})
    assert_array_equal(y, x.reshape(3, -1, y.shape[1]).sum(axis=1))
