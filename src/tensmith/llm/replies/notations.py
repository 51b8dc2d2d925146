"""Turns a tool's parameters into a grammar, for the notations other than JSON, which `llguidance` lacks.

    {"properties": {"n": {"type": "integer"}}, "required": ["n"]}
    "(" "n=" %json {"type": "integer"} ")"                            for Python

The grammar allows only valid values, though not all of them: an object that lists its properties takes no
others unless it says so. Properties come in any order, since a template may show them in an order of its own.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tensmith.base.errors import InputError
from tensmith.llm.grammars import Rules, is_regex, json_rule, literal
from tensmith.llm.replies.schemas import ANNOTATIONS, Parameters, Schema

RAW_QUOTE, PARAMETER, END_PARAMETER = '<|"|>', "<parameter=", "</parameter>"
WORDS = {None: ("null", "None"), True: ("true", "True"), False: ("false", "False")}  # templates write both
_ANYTHING: Schema = {}
_OF_STRINGS = {"minLength", "maxLength", "pattern", "format"}
_BITS = 63  # a rule's parameter has one for each property that has come, and one more for all the rest
_COMMA, _TEXT = "/, ?/", "/(?s:.*)/"
_REGEX_SPELLINGS = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", "/": r"\/", "\n": r"\n"}


@dataclass(frozen=True)
class _Keys:
    """A key, with all up to its value, is one lexeme, so that a key that begins another does no harm."""

    forms: tuple[tuple[str, str], ...]  # what comes before and after
    pattern: str  # of those that need no escape
    separator: str = _COMMA
    gap: str = ""


class PythonNotation:
    """`(a=1, b='x', c={"d": None})`. Each method gives a part of a rule."""

    _argument_keys = _Keys((("", "="),), r"[^=\s\x00-\x1f\x22'(),:\[\]{}<][^=\n]*")
    _object_keys = _Keys((('"', '":'), ("'", "':")), r"[^\x22'\\\n]*", gap='" "?')

    def __init__(self, rules: Rules, parameters: Parameters) -> None:
        self._rules, self._parameters = rules, parameters
        self._names: dict[int, str] = {}

    def arguments(self) -> str:
        try:
            return self._arguments([*self._parameters.choices(self._parameters.schema)])
        except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
            reason = f"{type(error).__name__}: {error}"
            raise InputError(f"{self._parameters.name} cannot be enforced: {reason:.200}") from None

    def _arguments(self, choices: list[Schema]) -> str:
        return f'"(" {self._any_of(self._members(x, self._argument_keys, self._value) for x in choices)} ")"'

    def _any_of(self, options: Iterator[str]) -> str:
        if not (body := " | ".join(options)):
            raise InputError(f"{self._parameters.name} cannot be enforced: a part allows no value")
        return self._rules.add(body)

    def _value(self, schema: Schema | bool) -> str:
        if id(schema) not in self._names:  # named first, since it may refer to itself
            name = self._names[id(schema)] = self._rules.new_name()
            self._rules.define(name, self._any_of(map(self._choice, self._parameters.choices(schema))))
        return self._names[id(schema)]

    def _choice(self, schema: Schema) -> str:
        match kind := schema["type"]:
            case "string":
                return self._string(schema)
            case "array":
                return f'"[" {self._items(schema)} "]"'
            case "object":
                return f'"{{" {self._members(schema, self._object_keys, self._value)} "}}"'
            case "null" | "boolean":
                values = [schema.get("const")] if kind == "null" or "const" in schema else [True, False]
                return self._any_of(literal(word) for value in values for word in WORDS[value])
        return self._json(schema)

    def _json(self, schema: Schema) -> str:
        own = {key: value for key, value in schema.items() if key not in ANNOTATIONS}
        return self._rules.add(json_rule(own, self._parameters.name, lenient=not self._parameters.strict))

    def _string(self, schema: Schema) -> str:
        if "const" in schema:
            text = json.dumps(schema["const"], ensure_ascii=False)
            return self._any_of(map(literal, (text, "'" + text[1:-1].replace("'", r"\'") + "'")))
        if _OF_STRINGS & schema.keys():
            return self._json(schema)
        escape = r"\\([^ux]|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2})"
        return self._any_of(rf"/{quote}([^{quote}\\]|{escape})*{quote}/" for quote in (r"\x22", "'"))

    def _raw_string(self, schema: Schema, end: str) -> str:
        """A terminal for a string that has no escapes, and so cannot hold its `end`."""
        parts = [
            literal(schema["const"]) if "const" in schema else _TEXT,
            f"~({_TEXT} {literal(end)} {_TEXT})",
        ]
        if "minLength" in schema or "maxLength" in schema:
            parts.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
        if "pattern" in schema:
            if is_regex(whole := _anchored(schema["pattern"])):
                parts.append(whole)
            else:
                self._parameters.pass_over("this pattern")
        if "format" in schema:
            self._parameters.pass_over("format")
        return self._rules.add_terminal(" & ".join(parts))

    def _items(self, schema: Schema) -> str:
        other = schema.get("items", _ANYTHING)
        first, least, most = (
            schema.get("prefixItems") or [other],
            schema.get("minItems", 0),
            schema.get("maxItems"),
        )
        if other is False:
            first = [each for each in first if each is not False]
            most = len(first) if most is None else min(most, len(first))
        rest = '""'
        if most is None or most > len(first):
            counts = f"{max(least - len(first), 0)},{'' if most is None else most - len(first)}"
            rest = f"({_COMMA} {self._value(other)}){{{counts}}}"
        for at, item in reversed([*enumerate(first[:most])]):
            rest = self._rules.add(f"{_COMMA if at else ''} {self._value(item)} {rest}") + "?" * (at >= least)
        return rest

    def _members(self, schema: Schema, keys: _Keys, value: Callable[[Any], str]) -> str:
        listed, required = schema.get("properties", {}), dict.fromkeys(schema.get("required", ()))
        other = schema.get("additionalProperties", _ANYTHING)
        if len(required) > _BITS:
            self._parameters.pass_over(f"more than {_BITS} required properties")
        members = []
        for name in {**required, **listed}:
            if not re.fullmatch(keys.pattern, name):
                raise InputError(
                    f"{self._parameters.name} cannot be enforced: no call can spell {name!r:.60}"
                )
            if name in required or listed[name] is not False:
                members.append((self._key(keys, literal(name)), value(listed.get(name, other))))
        count = min(len(members), _BITS)
        if other is not False and ("additionalProperties" in schema or not listed):
            names = "".join(f" & ~{literal(name)}" for name in {**required, **listed})
            members.append((self._key(keys, f"(/{keys.pattern}/{names})"), value(other)))
        if not members:
            return '""'
        rule, separator = self._rules.new_name(), self._rules.new_name()
        options = [f'"" %if is_ones([0:{min(len(required), _BITS)}])' if required else '""']
        for at, (key, rest) in enumerate(members):
            bit, once = (at, f"%if bit_clear({at})") if at < count else (_BITS, "")
            options.append(
                f"{separator}::_ {self._rules.add(f'{key} {keys.gap} {rest}')} {rule}::set_bit({bit}) {once}"
            )
        self._rules.define(f"{rule}::_", " | ".join(options))
        self._rules.define(f"{separator}::_", f'"" %if eq(_, 0) | {keys.separator} %if ne(_, 0)')
        return f"{rule}::0x0"

    def _key(self, keys: _Keys, name: str) -> str:
        return self._rules.add_terminal(
            " | ".join(f"{literal(before)} {name} {literal(after)}" for before, after in keys.forms)
        )


class GemmaNotation(PythonNotation):
    """`{a:1,b:<|"|>x<|"|>}`."""

    _object_keys = _Keys((("", ":"),), r"[^=\s\x00-\x1f\x22'(),:\[\]{}<][^:\n]*", gap='" "?')

    def _arguments(self, choices: list[Schema]) -> str:
        return self._any_of(map(self._choice, choices))

    def _string(self, schema: Schema) -> str:
        quote, text = self._rules.marker(RAW_QUOTE), self._raw_string(schema, RAW_QUOTE)
        if quote == literal(RAW_QUOTE):  # the lexer would read on into a quote that is not a token
            return self._rules.add_terminal(f"{quote} {text} {quote}")
        return f"{quote} {text} {quote}"


class TagNotation(PythonNotation):
    """`<parameter=a>`, a line break, the value, another, and `</parameter>`. Such a string has no quotes."""

    _argument_keys = _Keys(((PARAMETER, ">\n"),), r"[^>\n]+", separator='""')

    def _arguments(self, choices: list[Schema]) -> str:
        return self._any_of(self._members(each, self._argument_keys, self._parameter) for each in choices)

    def _parameter(self, schema: Schema | bool) -> str:
        return f'{self._any_of(map(self._through_end, self._parameters.choices(schema)))} "\\n"'

    def _through_end(self, schema: Schema) -> str:
        end = literal(f"\n{END_PARAMETER}")
        if schema["type"] != "string":
            return f"{self._choice(schema)} {end}"
        if not {"const", *_OF_STRINGS} & schema.keys():  # one that forgot the line break would never end
            end = literal(END_PARAMETER)
        return self._rules.add_terminal(f"{self._raw_string(schema, END_PARAMETER)} {end}")


def _anchored(pattern: str) -> str:
    """A schema's pattern may match anywhere, and a grammar's must match it all."""
    parts = [_REGEX_SPELLINGS.get(each, each) for each in re.findall(r"\\.|.", pattern, re.DOTALL)]
    start, end = parts[:1] == ["^"], parts[-1:] == ["$"]
    inner = "".join(parts[start : len(parts) - end])
    return f"/{'(?s:.*)' * (not start)}(?:{inner}){'(?s:.*)' * (not end)}/"
