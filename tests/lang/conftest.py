import pytest

from tensmith import lang


@pytest.fixture(params=["debug", "vm"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def executors():
    """Shared, so that the interpreter builds each kernel once."""
    with lang.create_executor("debug") as interpreter, lang.create_executor("vm") as compiled:
        yield {"debug": interpreter, "vm": compiled}


@pytest.fixture
def run(kind, executors):
    return executors[kind].evaluate
