"""The kinds of a GGUF file's tokens, and those that end a text."""

from gguf import TokenType

from tensmith.llm.config import Config
from tensmith.llm.gguf.files import GgufFile

SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
# A file states one or two, where `generation_config.json` had a list.
_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
}
_CONTROLS = _ENDS | {"<start_of_turn>"}


def token_types(own: Config, tokens: object) -> list[int]:
    if not (isinstance(tokens, list) and tokens and isinstance(tokens[0], str)):
        raise own.malformed("tokens", "a list of strings")
    types = own.get("token_type", [TokenType.NORMAL] * len(tokens))
    if not isinstance(types, list) or len(types) != len(tokens):
        raise own.malformed("token_type", f"a list of {len(tokens)} numbers")
    # Many files of Gemma leave the marks of a turn as ordinary tokens.
    return [
        TokenType.CONTROL if kind == TokenType.NORMAL and token in _CONTROLS else kind
        for token, kind in zip(tokens, types)
    ]


def read_end_ids(file: GgufFile) -> frozenset[int]:
    own = file.section("tokenizer.ggml")
    keys = [key for role in ("eos", "eot", "eom") if own.get(key := f"{role}_token_id") is not None]
    named = {}
    if (tokens := own.get("tokens")) is not None:
        pairs = enumerate(zip(tokens, token_types(own, tokens)))
        named = {token: id for id, (token, kind) in pairs if token in _ENDS and kind in SPECIAL}
    if "<|call|>" in named:  # gpt-oss, whose reply has several messages
        named.pop("<|end|>", None)
    return frozenset([*(own.count(key, least=0) for key in keys), *named.values()])
