"""Operators that look inside strings, which the host does for them."""

import numpy as np

from tensmith.base.dtypes import boolean, int32, int64, uint32
from tensmith.frontend.onnx.call import OnnxCall
from tensmith.frontend.onnx.registry import converts, extension
from tensmith.frontend.onnx.string_requests import for_each, rows_for_each
from tensmith.frontend.onnx.strings import Strings
from tensmith.ir.expr.size import maximum
from tensmith.ir.graph.node import Node, require
from tensmith.ops.creation import scalar
from tensmith.ops.data_sizes import flat_nonzero
from tensmith.ops.indexing import gather
from tensmith.ops.movement import expand, pad_axis, reshaped, same_shape, sliced
from tensmith.ops.precision import convert
from tensmith.ops.tables import looked_up
from tensmith.runtime.text import patterns
from tensmith.runtime.text.casing import case_changer

_HASHED = [f"tensor({name})" for name in ("string", "float", "double", "int32", "int64", "uint32", "uint64")]


@converts("StringConcat")
def string_concat(call: OnnxCall, a: Node, b: Node) -> Strings:
    a = expand(a, shape=b.shape)
    return Strings(for_each("concatenate", a, expand(b, shape=a.shape)))


@converts("RegexFullMatch")
def regex_full_match(call: OnnxCall, x: Node) -> Node:
    require(call.get("pattern") is not None, "its attribute 'pattern' is missing")
    patterns.compiled(call["pattern"])
    return for_each("full_match", x, gives=boolean, pattern=call["pattern"])


@converts("StringSplit")
def string_split(call: OnnxCall, x: Node) -> tuple[Strings, Node]:
    parts, counts = rows_for_each(
        "split", x, counted=True, delimiter=call.get("delimiter", ""), most=call.get("maxsplit", -1)
    )
    return Strings(parts), counts


@converts("StringNormalizer")
def string_normalizer(call: OnnxCall, x: Node) -> Strings:
    require(x.rank in (1, 2), f"it needs one or two axes, but has {x.rank}")
    action, locale = call.choice("case_change_action", "NONE", "LOWER", "UPPER"), call.get("locale", "")
    leading = (1,) * (x.rank - 1)
    words = reshaped(same_shape(x, (*leading, x.shape[-1])), x.shape[-1:])
    if stopwords := call.get("stopwords"):
        compared = words
        if not call["is_case_sensitive"]:
            compared = for_each("change_case", words, upper=False, locale=locale)
            stopwords = map(case_changer(False, locale), stopwords)
        keys = call.strings.ids(stopwords)
        kept = flat_nonzero(looked_up(compared, keys, np.zeros(len(keys), np.bool_), True))
        # Where no word is left, the result is one empty string.
        words = pad_axis(gather(words, kept, axis=0), scalar(0, int64), 0, 0, 1)
        words = sliced(words, 0, 0, maximum(kept.size, 1))
    if action != "NONE":
        words = for_each("change_case", words, upper=action == "UPPER", locale=locale)
    return Strings(reshaped(words, (*leading, words.size)))


@extension("com.microsoft.MurmurHash3", types=_HASHED, seed=0, positive=1)
def murmur_hash(call: OnnxCall, x: Node) -> Node:
    hashes = for_each("murmur_hash", x, strings=bool(call.string_operands), seed=call["seed"])
    return convert(hashes, uint32 if call["positive"] == 1 else int32)


@extension(
    "com.microsoft.Tokenizer",
    types=["tensor(string)"],
    mark=int,
    mincharnum=int,
    pad_value=str,
    separators=list[str],
    tokenexp=str,
)
def tokenizer(call: OnnxCall, x: Node) -> Strings:
    require(x.rank in (1, 2), f"it needs one or two axes, but has {x.rank}")
    for name in ("mark", "mincharnum", "pad_value"):
        require(name in call.attributes, f"its attribute {name!r} is missing")
    separators, shortest = call.get("separators", ()), call["mincharnum"]
    pattern = "" if separators else call.get("tokenexp", "")
    require(bool(separators or pattern), "it needs separators or a tokenexp")
    require(shortest > 0, "its mincharnum must be positive")
    if separators == ("",) or pattern == ".":
        require(shortest == 1, "its mincharnum must be 1, since each character is a token")
        separators, pattern = (), ""
    for each in (pattern,) if pattern else separators:
        patterns.compiled(each)
    settings = {"shortest": shortest, "mark": bool(call["mark"]), "pad": call["pad_value"]}
    return Strings(rows_for_each("tokenize", x, pattern=pattern, separators=separators, **settings)[0])
