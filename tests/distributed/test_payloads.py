import numpy as np

from tensmith.distributed.payloads import pack, unpack


def test_large_and_small_arrays_come_back_as_independent_copies() -> None:
    grid = np.arange(300.0 * 301).reshape(300, 301)
    arrays = [grid, grid.T, grid[::2], np.ones(70_001, np.uint8), np.arange(3), np.arange(20_000)]
    expected, body = [array.copy() for array in arrays], pack({"arrays": arrays})
    grid[:] = 0
    for actual, original in zip(unpack(body)["arrays"], expected, strict=True):
        np.testing.assert_array_equal(actual, original, strict=True)
        assert actual.flags.writeable and actual.flags.aligned
