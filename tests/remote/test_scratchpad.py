"""Schedules that place tiles in the scratchpad."""

from contextlib import ExitStack, closing

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tensmith import InputError, te, threads
from tensmith.base.host import host_target
from tensmith.remote.served import DeviceSettings
from tensmith.remote.served_cpu import ServedCpu

ROWS = np.arange(4000 * 96, dtype=np.float32).reshape(-1, 96) + 1


def mirrored(columns, placed=True):
    """Adds each row to its mirror image, reading a copy of the row in the scratchpad."""
    x = te.placeholder("x", ("n", columns))
    y = te.compute(x.shape, lambda i, j: x[i, j] + x[i, x.shape[1] - 1 - j], name="y")
    schedule = te.Schedule(y)
    row, _ = schedule[y].loops
    copy = schedule.cache_read(x, y, "scratchpad")
    schedule[y].parallel(row)
    if placed:
        copy.compute_at(row)
    return te.build(schedule, [x], threads=2)


def test_a_tile_lies_in_the_scratchpad_of_a_device_and_in_ordinary_memory_elsewhere(tmp_path):
    with mirrored(96) as kernel:
        assert_array_equal(kernel(ROWS), ROWS + ROWS[:, ::-1])
        kernel.save(tmp_path / "kernel.tsm")
    device = ServedCpu(DeviceSettings(host_target(), None, 2, 1024))
    with ExitStack() as stack:
        stack.callback(threads.configure, None)
        for _, acquire in device.resources():
            stack.enter_context(acquire())
        neighbour = device.store(np.full(32, -1, np.float32), scratchpad=True)
        program = stack.enter_context(closing(device.load(tmp_path / "kernel.tsm", 2)))
        for rows in (ROWS, ROWS[7:8]):
            assert_array_equal(program.run({"x": rows}, None, False)[0], rows + rows[:, ::-1])
        memory = np.frombuffer(device._mapping.view(), np.float32).copy()
        assert (neighbour.read() == -1).all()
    assert_array_equal(memory[32:128], ROWS[7])
    assert not memory[224:].any()


def test_a_model_whose_tiles_overflow_is_refused(session):
    with mirrored(640) as kernel:
        with session.load(kernel, threads=1) as model:
            assert_array_equal(model.run({"x": np.ones((3, 640))})[0], np.full((3, 640), 2))
            with pytest.raises(InputError, match="needs 2,560 bytes, which overflows the scratchpad"):
                session.load(kernel, threads=1)
        session.load(kernel, threads=1)


def test_only_a_tile_of_fixed_size_can_be_placed():
    with pytest.raises(te.ScheduleError, match="must have a fixed size"):
        mirrored("m")
    with pytest.raises(te.ScheduleError, match="place it with `compute_at`"):
        mirrored(96, placed=False)
