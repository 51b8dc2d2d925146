import pytest


def pytest_itemcollected(item):
    """Once a process has loaded the stand-in driver, it has GPUs for good, which other tests would see."""
    item.add_marker(pytest.mark.cuda)


@pytest.fixture(autouse=True)
def with_a_gpu(gpu):
    pass
