"""A sentence model in ONNX, with the tokenizer and the pooling that go with it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from tensmith.api import hub
from tensmith.api.model import Model
from tensmith.base.errors import ContextLengthError, InputError, ModelError, UnsupportedError
from tensmith.llm.config import Config, read_json
from tensmith.llm.text_format import refuse_if_far_too_long

_INPUTS = {"input_ids", "attention_mask", "token_type_ids"}
_POOLINGS = {"cls_token": "cls", "mean_tokens": "mean", "lasttoken": "last"}
_USUAL_LENGTH = 512
_COUNT_FROM_TWO = (
    "camembert",
    "mpnet",
    "roberta",
    "xlm-roberta",
)  # so no token has their first two positions


class Companions:
    """The files that lie beside a model, or a folder above it, as they do in the hub's repositories."""

    def __init__(self, source: str) -> None:
        self._source = source
        if (path := self._find("tokenizer.json")) is None:
            raise ModelError(f"there is no tokenizer.json beside '{source}', or in the folder above it")
        try:
            self.tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # `tokenizers` raises the base class itself
            raise ModelError(f"'{path}' is malformed: {error}") from None
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        config = self._config("config.json")
        unused = 2 if config.values.get("model_type") in _COUNT_FROM_TWO else 0
        self.most_tokens = config.count("max_position_embeddings", _USUAL_LENGTH + unused) - unused

    def pooling(self) -> str:
        config = self._config("1_Pooling/config.json")
        modes = [
            key.removeprefix("pooling_mode_") for key, on in config.values.items() if "mode_" in key and on
        ]
        mode = str(config.get("pooling_mode", " and ".join(modes) or "mean"))
        if (pooling := _POOLINGS.get(mode, mode)) not in _POOLINGS.values():
            raise UnsupportedError(f"the model pools by {mode}, which is not supported")
        return pooling

    def _config(self, name: str) -> Config:
        path = self._find(name)
        return Config(read_json(path) if path else {}, file=name)

    def _find(self, name: str) -> Path | None:
        if not self._source.startswith(hub.SCHEME):
            folders = Path(self._source).expanduser().absolute().parents[:2]
            return next((folder / name for folder in folders if (folder / name).is_file()), None)
        try:
            return hub.download("/".join([*self._source.split("/")[:4], name])).path
        except ModelError:
            return None


class SentenceModel:
    def __init__(self, model: Model, companions: Companions, pooling: str) -> None:
        self._model, self._companions, self._pooling = model, companions, pooling
        self._inputs = {each.name for each in model.inputs}
        if not {"input_ids", "attention_mask"} <= self._inputs <= _INPUTS:
            raise UnsupportedError(
                "a sentence model takes input_ids, attention_mask and perhaps token_type_ids, "
                f"but this takes {', '.join(sorted(self._inputs))}"
            )
        names = [each.name for each in model.outputs]
        self._output = "sentence_embedding" if "sentence_embedding" in names else names[0]
        self.width = self.embed([self.ids_of("a")]).shape[1]

    def ids_of(self, text: str | list[int]) -> list[int]:
        tokenizer, most = self._companions.tokenizer, self._companions.most_tokens
        if isinstance(text, str):
            refuse_if_far_too_long(tokenizer, text, most)
        ids: list[int] = tokenizer.encode(text).ids if isinstance(text, str) else text
        if not (text and ids):
            raise InputError("an input is empty")
        if len(ids) > most:
            raise ContextLengthError(f"an input has {len(ids)} tokens, past the context length of {most}")
        if min(ids) < 0 or max(ids) >= tokenizer.get_vocab_size():
            raise InputError("an input has a token id outside the vocabulary")
        return ids

    def embed(self, texts: Sequence[list[int]]) -> NDArray[np.float32]:
        """Rows of length 1."""
        lengths = np.array([*map(len, texts)])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(texts)
        feeds = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": ids * 0}
        [states] = self._model.run({name: feeds[name] for name in self._inputs}, [self._output])
        rows = np.asarray(states, np.float32)
        if rows.ndim == 3:
            rows = self._pooled(rows, mask, lengths)
        return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12), np.float32)

    def _pooled(self, states: NDArray[np.float32], mask: NDArray[np.bool_], lengths: NDArray[Any]) -> Any:
        if self._pooling == "mean":
            return states.sum(1, where=mask[..., None])  # whose length does not matter
        return states[np.arange(len(states)), lengths - 1 if self._pooling == "last" else 0]
