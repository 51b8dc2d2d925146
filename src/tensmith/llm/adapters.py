"""A LoRA adapter as PEFT saves it, merged into each weight as that is read."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tensmith.base.errors import ModelError, UnsupportedError
from tensmith.llm.config import Config, read_json
from tensmith.llm.tensor_files import Tensors, TensorSource

if TYPE_CHECKING:
    from tensmith.llm.coded import Stored

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_WRAPPER = "base_model.model."  # that PEFT puts before each name
# Variants whose answers are not those of a merged weight.
_NOT_IMPLEMENTED = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
    "ensure_weight_tying",
)


class Adapter:
    """A folder's settings. No tensor has been read yet."""

    def __init__(self, folder: Path) -> None:
        self.files = [folder / ADAPTER_CONFIG, folder / ADAPTER_WEIGHTS]
        self._config = config = Config(read_json(folder / ADAPTER_CONFIG), file=ADAPTER_CONFIG)
        config.choice("peft_type", None, {"LORA": None})
        # The other ways to start also change the base's weights.
        config.refuse("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
        for key in _NOT_IMPLEMENTED:
            config.refuse(key, False, [])
        if not self.files[1].is_file():
            raise ModelError(
                f"'{folder}' has no {ADAPTER_WEIGHTS}. A pickle is not read, since it can run code"
            )
        self.is_transposed = config.flag("fan_in_fan_out", False)

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        (ranks, rank_key), (alphas, alpha_key) = (
            self._setting(module, *keys) for keys in (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern"))
        )
        rank = ranks.count(rank_key, 8)
        divisor = math.sqrt(rank) if self._config.flag("use_rslora", False) else rank
        return rank, alphas.number(alpha_key, 8) / divisor

    def _setting(self, module: str, key: str, exceptions: str) -> tuple[Config, str]:
        """Where the module's value is: under the first pattern that matches the end of its name, if any."""
        import re2

        patterns = self._config.section(exceptions)
        for pattern in patterns.values:
            try:
                if re2.fullmatch(rf"(.*\.)?({pattern})", module):
                    return patterns, pattern
            except re2.error:
                raise self._config.malformed(exceptions, "keyed by regular expressions") from None
        return self._config, key


class Adapted:
    """A checkpoint's tensors, as the adapter changes them. A merged weight is float32."""

    def __init__(self, base: TensorSource, prefix: str, adapter: Adapter) -> None:
        self._base, self.read_bytes, self.drop_pages = base, base.read_bytes, base.drop_pages
        self._adapter, self._own = adapter, Tensors(adapter.files[1:], prefix, _WRAPPER, ADAPTER_CONFIG)

    def __contains__(self, name: str) -> bool:
        return name in self._base

    def read(self, name: str, *shape: int, stored: str | None = None) -> "Stored":
        module, _, kind = name.rpartition(".")
        result = self._base.read(name, *shape, stored=stored)
        for replacement in (name, f"{module}.base_layer.{kind}"):  # a module that was trained whole
            if replacement in self._own:
                result = self._own.read(replacement, *shape)
        if kind == "weight" and f"{module}.lora_embedding_A" in self._own:
            return self._merged(module, result.astype(np.float32).T, "lora_embedding_A", "lora_embedding_B").T
        if kind != "weight" or f"{module}.lora_A.weight" not in self._own:
            return result
        flip = np.transpose if self._adapter.is_transposed and module != "lm_head" else np.asarray
        return flip(self._merged(module, flip(result.astype(np.float32)), "lora_A.weight", "lora_B.weight"))

    def unread(self) -> dict[str, str]:
        if name := next(iter(self._own.unread().values()), None):
            raise UnsupportedError(f"the adapter has a tensor {name!r}, for which this model has no use")
        return self._base.unread()

    def _merged(self, module: str, weight: NDArray[Any], first: str, second: str) -> NDArray[np.float32]:
        """`weight` is `[outputs, inputs]`."""
        full_name = self._own.full_name(f"{module}.{first}").removeprefix(_WRAPPER).removesuffix(f".{first}")
        (rank, scale), (outputs, inputs) = self._adapter.rank_and_scale(full_name), weight.shape
        a = self._own.read(f"{module}.{first}", rank, inputs).astype(np.float32)
        b = self._own.read(f"{module}.{second}", outputs, rank).astype(np.float32)
        merged: NDArray[np.float32] = weight + b * np.float32(scale) @ a
        if (magnitudes := f"{module}.lora_magnitude_vector") in self._own:  # DoRA
            merged *= (self._own.read(magnitudes, outputs) / np.linalg.norm(merged, axis=1))[:, None]
        merged.flags.writeable = False  # or a constant would copy it
        return merged
