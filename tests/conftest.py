"""Settings that every test shares."""

import os
from collections.abc import Iterator

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when onnxruntime is imported


@pytest.fixture(scope="session", autouse=True)
def private_compile_cache(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    """Keep the tests out of the user's compile cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSMITH_CACHE_DIR", str(tmp_path_factory.mktemp("compile-cache")))
        yield
