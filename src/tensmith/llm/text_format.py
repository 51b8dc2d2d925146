"""Reads a checkpoint's tokenizer and chat templates, and makes prompts with them."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensmith.base.errors import ContextLengthError, InputError, ModelError, TensmithError, UnsupportedError
from tensmith.llm.config import CONFIG, GENERATION_CONFIG, Config, read_if_present
from tensmith.llm.control_tokens import FENCE, ControlTokens
from tensmith.llm.extras import require_extra
from tensmith.llm.gguf.names import is_gguf
from tensmith.llm.gguf.opening import open_gguf

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_SLICE_CHARACTERS, _TOKENS_OF_A_CUT = 1 << 15, 64  # more than cutting a word in two can add


def end_ids(path: Path) -> frozenset[int]:
    """Every token that a GGUF file, or either configuration, says ends a text."""
    if is_gguf(path):
        file = open_gguf(path)
        from tensmith.llm.gguf.tokens import read_end_ids

        return read_end_ids(file)
    found: set[int] = set()
    for name in (CONFIG, GENERATION_CONFIG):
        config = Config(read_if_present(path / name), file=name)
        value = config.get("eos_token_id", config.section("text_config").get("eos_token_id"))
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if not all(type(each) is int for each in ids):
            raise ModelError(f"eos_token_id in {name} must be an integer or a list of them, not {value!r}")
        found.update(ids)
    return frozenset(found)


def refuse_if_far_too_long(tokenizer: "Tokenizer", text: str, most_tokens: int) -> None:
    """Counts by slices. Megabytes encoded at once would hold the GIL, and so every thread, for seconds."""
    count = 0
    for end in range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS):
        count += len(tokenizer.encode(text[end - _SLICE_CHARACTERS : end])) - _TOKENS_OF_A_CUT
        if count > most_tokens:
            raise ContextLengthError(
                f"the text has over {count} tokens, past the context length of {most_tokens}"
            )


class TextFormat:
    most_tokens: int | None = None  # if it is set, a text with far more is refused early

    def __init__(self, path: Path) -> None:
        require_extra()
        try:
            self.tokenizer, config, self.templates = (_read_gguf if is_gguf(path) else _read_folder)(path)
            self._special_tokens = _special_tokens(config)
            self._first_id: int | None = config["first_id"] if is_gguf(path) else None
            self.escapes = bool(config.get("sanitize_control_tokens"))  # whether messages are kept as text
            self._controls = ControlTokens(
                self.tokenizer, self.templates.values(), config.get("chat_control_tokens")
            )
        except TensmithError:
            raise
        except Exception as error:  # `tokenizers` raises the base class itself
            reason = f"{type(error).__name__}: {error}".removeprefix("Exception: ")
            raise ModelError(f"the tokenizer's files in '{path}' are malformed: {reason}") from error

    @property
    def has_template(self) -> bool:
        return bool(self.templates)

    @property
    def turn_ends(self) -> frozenset[int]:
        """The tokenizer's end token. A fine-tune's `config.json` often still names only its base's."""
        id = self.tokenizer.token_to_id(self._special_tokens.get("eos_token", ""))
        return frozenset(() if id is None else [id])

    def require_template(self) -> None:
        if not self.templates:
            raise UnsupportedError(
                "this model has no chat template, and only continues text: chat needs an instruct model"
            )

    def encode(self, prompt: object) -> list[int]:
        if not isinstance(prompt, str):
            raise InputError(
                f"the prompt must be a string, not {type(prompt).__name__}: "
                "chat takes messages, and generate_ids takes ids"
            )
        return self._encode(prompt, lambda text: self.tokenizer.encode(text).ids)

    def render_chat(
        self, messages: object, variables: object, adapt: Callable[[Any], None] | None = None
    ) -> str:
        from tensmith.llm.templates import render_chat

        self.require_template()
        escape = [self._controls.fenced] if self.escapes else []
        return render_chat(self.templates, self._special_tokens, messages, variables, *escape, adapt=adapt)

    def encode_chat(self, prompt: str) -> list[int]:
        """The template has written the special tokens, but one in a GGUF file may leave out the first."""
        if self.escapes:
            ids = self._encode(prompt, self._controls.encode)
        else:
            ids = self._encode(prompt, lambda text: self.tokenizer.encode(text, add_special_tokens=False).ids)
        return ids if self._first_id is None or ids[:1] == [self._first_id] else [self._first_id, *ids]

    def _encode(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt is not valid Unicode: it holds {text[error.start]!a}") from None
        try:
            if self.most_tokens:
                refuse_if_far_too_long(self.tokenizer, text.replace(FENCE, ""), self.most_tokens)
            return encode(text)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"the tokenizer cannot encode the prompt: {error}") from error


def _read_gguf(path: Path) -> tuple["Tokenizer", dict[str, Any], dict[str, str]]:
    file = open_gguf(path)
    from tensmith.llm.gguf.tokenizer import read_tokenizer

    tokenizer, config = read_tokenizer(file)
    return tokenizer, config, _read_templates(path, config)


def _read_folder(folder: Path) -> tuple["Tokenizer", dict[str, Any], dict[str, str]]:
    config = _read_config(folder)
    templates, tokenizer = _read_templates(folder, config), _read_tokenizer(folder, config)
    _add_missing_tokens(tokenizer, config, list(_special_tokens(config).values()))
    return tokenizer, config, templates


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    return {
        name: _content(token)
        for name, token in config.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }


def _read_config(folder: Path) -> dict[str, Any]:
    config = read_if_present(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # an older checkpoint, which has these in files of their own
        config |= read_if_present(folder / "special_tokens_map.json")
        added = read_if_present(folder / "added_tokens.json")
        config["added_tokens_decoder"] = {id: {"content": content} for content, id in added.items()}
    if (
        not config.get("tokenizer_class")
        and read_if_present(folder / "config.json").get("model_type") == "gpt2"
    ):
        config["tokenizer_class"] = "GPT2Tokenizer"
    return _GPT2_TOKENS | config if _is_gpt2(config) else config


def _is_gpt2(config: dict[str, Any]) -> bool:
    return config.get("tokenizer_class") in ("GPT2Tokenizer", "GPT2TokenizerFast")


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _read_templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """By name. Files take the place of all that the configuration has."""
    files = {file.stem: file for file in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    templates = (
        {name: file.read_text("utf-8") for name, file in files.items()} or config.get("chat_template") or {}
    )
    if isinstance(templates, str):
        templates = {"default": templates}
    elif isinstance(templates, list):
        templates = {each["name"]: each["template"] for each in templates}
    if not isinstance(templates, dict) or not all(isinstance(each, str) for each in templates.values()):
        raise ModelError("chat_template in tokenizer_config.json must be a string, or a list of named ones")
    return templates


def _read_tokenizer(folder: Path, config: dict[str, Any]) -> "Tokenizer":
    from tokenizers import Tokenizer

    if (folder / "tokenizer.json").exists():
        tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
        tokenizer.no_truncation()  # left over from training, and would silently change a prompt
        tokenizer.no_padding()
        return tokenizer
    if _is_gpt2(config) and (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
        return _gpt2_tokenizer(folder, config)
    for pattern in ("*.model", "*.tiktoken", "tekken.json", "vocab.*"):
        if file := next(folder.glob(pattern), None):
            raise UnsupportedError(
                f"a tokenizer stored only as {file.name} is not supported. To add its tokenizer.json, "
                "call AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER) in transformers"
            )
    raise ModelError(f"'{folder}' has no tokenizer.json, so only logits and generate_ids can use this model")


def _gpt2_tokenizer(folder: Path, config: dict[str, Any]) -> "Tokenizer":
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    tokenizer = Tokenizer(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")))
    tokenizer.decoder = decoders.ByteLevel()
    if config.get("add_bos_token"):
        first = _content(config["bos_token"])
        _add_missing_tokens(tokenizer, config, [first])
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[first, "$A"], special_tokens=[(first, tokenizer.token_to_id(first))]
        )
    return tokenizer


def _add_missing_tokens(tokenizer: "Tokenizer", config: dict[str, Any], special: list[str]) -> None:
    """The configuration may list added tokens that the tokenizer's own file lacks."""
    from tokenizers import AddedToken

    listed = config.get("additional_special_tokens") or config.get("extra_special_tokens") or []
    special = [*special, *map(_content, listed.values() if isinstance(listed, dict) else listed)]
    tokens: dict[str, AddedToken] = {}
    for _, token in sorted(config["added_tokens_decoder"].items(), key=lambda item: int(item[0])):
        flags = {"special": token["content"] in special} | {
            flag: token[flag] for flag in _ADDED_TOKEN_FLAGS if flag in token
        }
        tokens[token["content"]] = AddedToken(token["content"], **flags)
    tokens |= {content: AddedToken(content, special=True) for content in special if content not in tokens}
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    if missing := [token for content, token in tokens.items() if content not in known]:
        tokenizer.add_tokens(missing)
