"""A tool's parameters, as alternatives that each have one type."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeAlias
from urllib.parse import unquote

from tensmith.base.errors import InputError
from tensmith.llm.grammars import json_rule

Schema: TypeAlias = Mapping[str, Any]


_KINDS = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
ANNOTATIONS = {"title", "description", "default", "examples", "$defs", "definitions"}
_NOT_ENFORCED = {"oneOf", "allOf", "patternProperties", "minProperties", "maxProperties"}  # besides JSON's
_MOST_CHOICES = 50_000  # references can double them at each level


def is_of(value: object, kinds: Collection[str]) -> bool:
    return _KINDS[type(value)] in kinds or (type(value) is int and "number" in kinds)


class Parameters:
    """One tool's schema. Unless it is `strict`, keywords that cannot be enforced are passed over."""

    def __init__(self, schema: Schema, name: str, strict: bool) -> None:
        self.schema, self.name, self.strict = schema, name, strict
        self._choices: dict[int, tuple[object, list[Schema]]] = {}
        self._count = 0

    def json_rule(self) -> str:
        return json_rule(self.schema, self.name, lenient=not self.strict)

    def choices_of(self, key: str) -> list[Schema]:
        """Of an argument."""
        schemas = (
            each.get("properties", {}).get(key, each.get("additionalProperties", True))
            for each in self.choices(self.schema)
        )
        return [choice for schema in schemas for choice in self.choices(schema)]

    def choices(self, schema: Schema | bool) -> list[Schema]:
        """Its alternatives, each of one type, and with no reference at the top."""
        if id(schema) not in self._choices:
            self._choices[id(schema)] = schema, list(self._expand(schema))
        return self._choices[id(schema)][1]

    def pass_over(self, keyword: str) -> None:
        if self.strict:
            raise InputError(f"{self.name} cannot be enforced: this model's calls cannot follow {keyword}")

    def _expand(self, schema: Schema | bool) -> Iterator[Schema]:
        self._count += 1
        if self._count > _MOST_CHOICES:
            raise InputError(f"{self.name} cannot be enforced: there are too many alternatives")
        if schema is False:
            return
        rest = {} if schema is True else dict(schema)
        if "$ref" in rest:
            options = [self._resolve(rest.pop("$ref"))]
        elif len(rest.get("allOf", ())) == 1:
            options = rest.pop("allOf")
        elif "anyOf" in rest:
            options = rest.pop("anyOf")
        elif "oneOf" in rest and not self.strict:
            options = rest.pop("oneOf")
        else:
            for keyword in _NOT_ENFORCED & rest.keys():
                self.pass_over(keyword)
            yield from _by_type(rest)
            return
        for option in filter(lambda each: each is not False, options):
            option = {} if option is True else option
            for keyword in (option.keys() & rest.keys()) - ANNOTATIONS:
                if option[keyword] != rest[keyword]:
                    self.pass_over(f"two values of {keyword}")
            merged = {**rest, **option}
            if "properties" in rest and "properties" in option:
                merged["properties"] = {**rest["properties"], **option["properties"]}
            yield from self._expand(
                merged | {"required": [*rest.get("required", ()), *option.get("required", ())]}
            )

    def _resolve(self, reference: str) -> Any:
        value: Any = self.schema
        for step in unquote(reference).split("/")[1:] if re.fullmatch("#(/.*)?", reference) else [reference]:
            step = step.replace("~1", "/").replace("~0", "~")
            value = value[int(step) if isinstance(value, list) else step]
        return value


def _by_type(schema: Schema) -> Iterator[Schema]:
    implied = "object" if "properties" in schema else "array" if "items" in schema else [*_KINDS.values()]
    kinds = [kinds] if isinstance(kinds := schema.get("type", implied), str) else kinds
    if "const" not in schema and "enum" not in schema:
        yield from ({**schema, "type": kind} for kind in kinds)
        return
    for value in [schema["const"]] if "const" in schema else schema["enum"]:
        if is_of(value, kinds):
            yield _only(value)


def _only(value: Any) -> Schema:
    if isinstance(value, list):
        items = [{"const": each} for each in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(value)}
    if isinstance(value, dict):
        properties = {key: {"const": each} for key, each in value.items()}
        return {
            "type": "object",
            "properties": properties,
            "required": [*value],
            "additionalProperties": False,
        }
    return {"type": _KINDS[type(value)], "const": value}
