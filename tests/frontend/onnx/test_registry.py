"""The registry agrees with ONNX's schemas and with the documentation."""

import inspect

from onnx import defs

from scripts.list_operators import PAGE, page
from tensmith.frontend.onnx.registry import NEWEST_OPSET, OLDEST_OPSET, OPERATORS


def test_the_operators_page_is_current():
    assert PAGE.read_text() == page(), "run scripts/list_operators.py"


def test_fixed_operands_have_their_schemas_names():
    for name, entry in OPERATORS.items():
        domain, _, operator = name.rpartition(".")
        schema = entry.schema or defs.get_schema(operator, NEWEST_OPSET, domain)
        assert set(entry.fixed) <= {formal.name for formal in schema.inputs}, name


def test_each_converter_takes_the_operands_of_every_version():
    for name, entry in OPERATORS.items():
        opsets = range(OLDEST_OPSET, NEWEST_OPSET + 1) if entry.convert else ()
        for opset in filter(lambda opset: defs.has(name, opset), opsets):
            schema = defs.get_schema(name, opset)
            for count in (schema.min_input, min(schema.max_input, 9)):
                assert inspect.signature(entry.convert).bind("call", *range(count))
