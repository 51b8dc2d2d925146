"""For tests that need something of the system, which `.ci/run` provides."""

import os

import pytest


def require(present: object, reason: str) -> None:
    """Skip the test if it is absent, except in CI."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
