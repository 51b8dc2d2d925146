"""Rewrites a call's arguments as JSON while they arrive.

(city='Oslo', exact=True)                                    Python
{city:<|"|>Oslo<|"|>,exact:true}                             Gemma 4
<parameter=city>\\nOslo\\n</parameter>\\n<parameter=exact>...    Qwen3.5
"""

import json
from collections.abc import Sequence
from contextlib import suppress

from tensmith.llm.replies.notations import END_PARAMETER, PARAMETER, RAW_QUOTE, WORDS
from tensmith.llm.replies.scanner import Scan, ScanError, Scanner, Write
from tensmith.llm.replies.schemas import Parameters, Schema, is_of

_CLOSING = {"{": "}", "(": "}", "[": "]"}
_JSON_WORDS = {each: spellings[0] for spellings in WORDS.values() for each in spellings}


def copy_value(scanner: Scanner, write: Write) -> Scan[None]:
    """Of JSON, Python or Gemma, which need not be told apart. The grammar has kept them apart."""
    brackets: list[str] = []
    mark = ""
    while True:
        wants_key = mark in ("{", "(", ",") and brackets[-1] != "["
        yield from scanner.skip_space()
        mark = yield from scanner.accept(*"{([])},:=\"'", RAW_QUOTE)
        if mark in _CLOSING:
            brackets.append(mark)
            write("[" if mark == "[" else "{")
        elif mark in ('"', "'", RAW_QUOTE):
            write('"')
            yield from _copy_string(scanner, mark, write)
            write('"')
        elif not mark and wants_key:
            key = yield from scanner.text_until("=" if brackets[-1] == "(" else ":")
            write(f'"{_escaped(key)}"')
        elif not mark:
            word = yield from scanner.text_until(*",])} \n<")
            write(_JSON_WORDS.get(word, word or (yield from scanner.characters(1))))
        elif not brackets:
            raise ScanError
        else:
            write(", " if mark == "," else ": " if mark in ":=" else _CLOSING[brackets.pop()])
        if not brackets:
            return


def copy_parameters(scanner: Scanner, write: Write, end: str, parameters: Parameters) -> Scan[None]:
    """Qwen3.5 has no quotes around a string, so only the schema tells 1 from "1"."""
    write("{")
    separator = ""
    while (yield from scanner.expect(PARAMETER, end)) != end:
        key = yield from scanner.text_before(">\n")
        write(f'{separator}"{_escaped(key)}": ')
        separator, ends = ", ", (f"\n{END_PARAMETER}", END_PARAMETER)
        choices = parameters.choices_of(key)
        if (kinds := {each["type"] for each in choices}) == {"string"}:
            write('"')
            yield from scanner.copy_past(ends, lambda text: write(_escaped(text)))
            write('"')
            continue
        if "string" in kinds:
            write(_typed((yield from scanner.text_until(*ends)), choices))
        else:
            yield from copy_value(scanner, write)
        yield from scanner.expect(END_PARAMETER)
    write("}")


def _typed(text: str, choices: Sequence[Schema]) -> str:
    """Of a value that may be a string, and is one unless it reads as another type that the schema has."""
    scanner, pieces, kinds = Scanner(), list[str](), {each["type"] for each in choices} - {"string"}
    scanner.held, scanner.has_ended = f"{text}\n", True
    with suppress(ScanError, ValueError, RecursionError):
        next(copy_value(scanner, pieces.append), None)
        value = json.loads("".join(pieces))
        is_listed = any(each.get("const") == text for each in choices)
        if is_of(value, kinds) and not (scanner.held.strip() or is_listed):
            return json.dumps(value, ensure_ascii=False, allow_nan=False)
    return f'"{_escaped(text)}"'


def _copy_string(scanner: Scanner, quote: str, write: Write) -> Scan[None]:
    markers = [quote] if quote == RAW_QUOTE else [quote, "\\"]
    while (yield from scanner.copy_past(markers, lambda text: write(_escaped(text)))) != quote:
        match letter := (yield from scanner.characters(1)):
            case "'":
                write(letter)
            case "x":
                write("\\u00")
            case _:  # Python keeps the backslash of an escape that it does not know
                write(f"\\{letter}" if letter in '"\\/bfnrtu' else _escaped(f"\\{letter}"))


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
