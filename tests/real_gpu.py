"""A pytest plugin (`-p tests.real_gpu`) that runs the GPU's tests on the driver that this machine has.

A test is skipped as soon as it uses one of the emulator's controls, or a GPU that is not there.
"""

import os

import pytest

from tensmith import UnsupportedError
from tests import gpu_emulator

REASON = "it needs the emulator's controls"


class _NoControls:
    def __getattr__(self, name):
        pytest.skip(REASON)


def _environment(**settings):
    return pytest.skip(REASON) if settings else dict(os.environ)


def pytest_configure():
    gpu_emulator.enable, gpu_emulator.environment = _NoControls, _environment


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except UnsupportedError as error:
        if "there is no GPU cuda:" in str(error):
            pytest.skip(str(error))
        raise
