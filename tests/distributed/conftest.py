from collections.abc import Iterator

import pytest

from tensmith.distributed import Session
from tests.distributed.kinds import KINDS, open_session


@pytest.fixture(scope="module", autouse=True)
def workers_keep_bytecode() -> Iterator[None]:
    """Hundreds of workers start here, and parsing the package again would double the time of each."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        yield


@pytest.fixture(scope="module", params=KINDS)
def kind(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture(scope="module")
def session(kind: str) -> Iterator[Session]:
    """Three workers that a module's tests share, which also shows that each test leaves them usable."""
    with open_session(kind, 3) as opened:
        yield opened
