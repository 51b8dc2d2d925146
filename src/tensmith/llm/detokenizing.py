"""Turns ids into text one at a time, in pieces that join to what decoding them all at once gives.

A token alone has no text of its own. It may hold part of a character, and a SentencePiece decoder drops
the space in front of the first word only. Decoding everything again for each token would take quadratic time.
"""

import codecs
import re
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")


def _byte_alphabet() -> dict[str, int]:
    """A byte-level vocabulary spells each byte as itself if that is visible, and the rest from U+0100 on."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + at): byte for at, byte in enumerate(others)}


_BYTES = _byte_alphabet()


def token_bytes(tokenizer: "Tokenizer", id: int) -> bytes:
    """What one token spells in the middle of a text, which may be part of a character."""
    from tokenizers.decoders import ByteLevel

    token: str = tokenizer.id_to_token(id) or ""
    if isinstance(tokenizer.decoder, ByteLevel):
        return _spelled(token)
    return bytes([int(token[1:-1], 16)]) if _BYTE_TOKEN.fullmatch(token) else token.replace("▁", " ").encode()


def _spelled(token: str) -> bytes:
    try:
        return bytes(map(_BYTES.__getitem__, token))
    except KeyError:  # an added token, which is spelled as it is
        return token.encode()


class Detokenizer:
    """Gives the text that ids add to `prompt`.

    Ids past the vocabulary add none. Nor do special tokens, unless they are `shown`.
    """

    def __init__(
        self, tokenizer: "Tokenizer", prompt: Sequence[int] = (), shown: Collection[str] = ()
    ) -> None:
        from tokenizers.decoders import ByteLevel

        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder().items()
        self.hidden = {
            id: token.content for id, token in added if token.special and token.content not in shown
        }
        self._joiner: _Bytes | _Window
        if isinstance(tokenizer.decoder, ByteLevel):
            self._joiner = _Bytes()
        else:
            self._joiner = _Window(tokenizer, filter(None, map(self._token, reversed(prompt))))

    def add(self, id: int) -> str:
        token = self._token(id)
        return "" if token is None else self._joiner.add(token)

    def flush(self) -> str:
        """What was held back. A character that was never completed becomes U+FFFD."""
        return self._joiner.flush()

    def _token(self, id: int) -> str | None:
        return None if id in self.hidden else self._tokenizer.id_to_token(id)


class _Bytes:
    """For byte-level BPE, whose text is its tokens' bytes read as UTF-8."""

    def __init__(self) -> None:
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, token: str) -> str:
        return self._utf8.decode(_spelled(token))

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


class _Window:
    """For any other decoder: decodes new tokens after the last ones given out, and takes the difference."""

    def __init__(self, tokenizer: "Tokenizer", prompt_backwards: Iterator[str]) -> None:
        self._decode = " ".join if tokenizer.decoder is None else tokenizer.decoder.decode
        self._byte_fallback = self._decode(["<0x41>"]) == "A"
        self._held: list[str] = []
        self._before: list[str] = []
        for token in prompt_backwards:
            self._before = ["<0x41>" if self._is_byte(token) else token]  # a byte that is a whole character
            if not self._is_byte(token):
                break

    def add(self, token: str) -> str:
        self._held.append(token)
        if self._byte_fallback:
            # One bad byte turns its whole run of bytes into U+FFFD, so no part of a run is certain.
            return "" if self._is_byte(token) else self.flush()
        return "" if self._new_text().endswith("\ufffd") else self.flush()

    def flush(self) -> str:
        text = self._new_text()
        self._before, self._held = self._held or self._before, []
        return text

    def _new_text(self) -> str:
        if not self._held:
            return ""
        known = len(self._decode(self._before)) if self._before else 0
        return str(self._decode(self._before + self._held)[known:])

    def _is_byte(self, token: str) -> bool:
        return self._byte_fallback and _BYTE_TOKEN.fullmatch(token) is not None
