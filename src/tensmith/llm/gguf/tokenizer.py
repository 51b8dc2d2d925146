"""Builds the tokenizer that a GGUF file describes."""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tensmith.base.errors import ModelError
from tensmith.llm.config import Config
from tensmith.llm.gguf.files import GgufFile
from tensmith.llm.gguf.tokens import SPECIAL, token_types

_SPACE = "▁"
_ENDINGS = "'(?i:s|t|re|ve|m|ll|d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'(?:s|t|re|ve|m|ll|d)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_ENDINGS}|{_LEAD}[{letters}]+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# A file only names how its text is cut into words. Each pattern cuts the pieces of the one before.
_WORDS = {
    name: patterns
    for names, patterns in {
        "gpt-2 phi-2 mpt olmo granite-docling": [_GPT2],
        "smollm starcoder refact command-r minerva-7b": [r"\p{N}", _GPT2],
        "llama3 llama-v3 llama-bpe falcon3 lfm2 dbrx smaug-bpe": [_by_letters("{1,3}")],
        "qwen2 deepseek-r1-qwen stablelm2 megrez": [_by_letters("")],
        "qwen35": [_by_letters("", r"\p{L}\p{M}")],
        "gpt-4o llama4": [_by_case("{1,3}", f"(?:{_ENDINGS})?")],
        "tekken pixtral": [_by_case("", "")],
    }.items()
    for name in names.split()
}
# These take a word whole if the vocabulary has it, and begin a text with a token.
_AS_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "lfm2", "tekken", "pixtral")


def read_tokenizer(file: GgufFile) -> tuple[Tokenizer, dict[str, Any]]:
    """Also gives what `tokenizer_config.json` would hold, and any `first_id` that every text has."""
    own = file.section("tokenizer.ggml")
    if own.get("model", "none") in ("none", "no_vocab"):
        raise ModelError(f"'{file.path}' has no tokenizer, so only logits and generate_ids can use it")
    build = own.choice("model", None, {"gpt2": _bytes, "llama": _sentence_pieces, "gemma4": _sentence_pieces})
    tokens = own.get("tokens")
    types, tokenizer = token_types(own, tokens), build(own, tokens)
    # Phi-3's tokens take in the white space after them, which a file has no way to say.
    is_phi3 = "phi3" in str(file.metadata.get("general.name")).lower().replace("-", "").replace(" ", "")
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=kind != TokenType.USER_DEFINED,
                normalized=False,
                rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, kind in zip(tokens, types)
            if kind in SPECIAL and token
        ]
    )
    usual = {"bos": 1, "eos": 2, "unknown": 0} if own.get("model") == "llama" else {}
    ids = {
        role: own.count(key, usual.get(role), 0, len(tokens) - 1)
        for role in ("bos", "eos", "unknown", "padding")
        if own.get(key := f"{role}_token_id", usual.get(role)) is not None
    }
    adds_bos = own.flag("add_bos_token", own.get("model") != "gpt2" or own.get("pre") in _AS_LLAMA3)
    adds_bos |= own.get("model") == "gemma4"  # which needs it, though many of its files say otherwise
    ends = {"bos": adds_bos, "text": True, "eos": own.flag("add_eos_token", False)}
    roles = [role for role, is_added in ends.items() if is_added and (role in ids or role == "text")]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=["$A" if role == "text" else role for role in roles],
        special_tokens=[{"id": role, "ids": [id], "tokens": [tokens[id]]} for role, id in ids.items()],
    )
    config: dict[str, Any] = {f"{role[:3]}_token": tokens[id] for role, id in ids.items()}
    config["first_id"] = ids.get("bos") if adds_bos else None
    named = file.section("tokenizer.chat_template").values
    templates = {**named, "default": file.metadata.get("tokenizer.chat_template")}
    return tokenizer, config | {"chat_template": {name: text for name, text in templates.items() if text}}


def _merges(own: Config) -> list[tuple[str, str]]:
    """The first of a pair may be a space itself."""
    if not isinstance(pairs := own.get("merges"), list):
        raise own.malformed("merges", "a list of pairs")
    return [(pair[:at], pair[at + 1 :]) for pair in pairs for at in [pair.index(" ", 1)]]


def _bytes(own: Config, tokens: list[str]) -> Tokenizer:
    patterns, vocabulary = own.choice("pre", None, _WORDS), {token: id for id, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, _merges(own), ignore_merges=own.get("pre") in _AS_LLAMA3))
    if own.flag("normalizer.nfc", False):
        tokenizer.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.Sequence([*cuts, spelling]),
        decoders.ByteLevel(),
    )
    return tokenizer


def _sentence_pieces(own: Config, tokens: list[str]) -> Tokenizer:
    vocabulary, is_scored = {token: id for id, token in enumerate(tokens)}, own.get("model") == "llama"
    merges = _merges_by_score(own, tokens, vocabulary) if is_scored else _merges(own)
    unknown = "<unk>" if "<unk>" in vocabulary else None
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    prefixes = own.flag("add_space_prefix", is_scored)
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_SPACE)] * prefixes, normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1)] * prefixes])
    return tokenizer


def _merges_by_score(own: Config, tokens: list[str], vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the best token, and on a tie the first two."""
    scores = own.get("scores", [0.0] * len(tokens))
    if not isinstance(scores, list) or len(scores) != len(tokens):
        raise own.malformed("scores", f"a list of {len(tokens)} numbers")
    found = [
        (-score, -at, token[:at], token[at:])
        for token, score in zip(tokens, scores)
        for at in range(1, len(token))
        if token[:at] in vocabulary and token[at:] in vocabulary
    ]
    return [(first, second) for *_, first, second in sorted(found)]
