import pytest

from tensmith.serving.language import ServedModel
from tests.llm.scripted import scripted_model
from tests.serving.servers import running


@pytest.fixture
def scripted(tmp_path):
    model, backend = scripted_model(ServedModel, tmp_path)
    backend.script = "Blue sky."
    with model:
        yield model, backend


@pytest.fixture
def backend(scripted):
    return scripted[1]


@pytest.fixture
def client(scripted):
    with running(scripted[0]) as client:
        yield client
