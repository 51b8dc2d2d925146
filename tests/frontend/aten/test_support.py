import torch

from scripts.list_pytorch_operators import PAGE, page
from tensmith.frontend.aten.call import COMPLEX_CONVERTERS, CONVERTERS


def test_the_page_of_converters_is_current():
    assert PAGE.read_text() == page(), "run scripts/list_pytorch_operators.py"


def test_every_converter_is_for_an_operator_that_pytorch_has():
    for name in {*CONVERTERS, *COMPLEX_CONVERTERS}:
        found = torch.ops if name.startswith("prims.") else torch.ops.aten
        for part in name.split("."):
            found = getattr(found, part, None)
        assert found is not None, name
