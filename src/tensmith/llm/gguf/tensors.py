"""A GGUF file's tensors, under the names and in the order that the original checkpoint had."""

import re
from typing import Any

import numpy as np
from gguf import ReaderTensor
from numpy.typing import NDArray

from tensmith.base.errors import ModelError, UnsupportedError
from tensmith.llm.architectures.settings import Settings
from tensmith.llm.coded import Coded, Repacker, Stored
from tensmith.llm.gguf.files import GgufFile
from tensmith.llm.gguf.settings import ROPE_TENSORS
from tensmith.llm.tensor_files import FLOAT_TYPES
from tensmith.ops.block_formats import FORMATS

# From a checkpoint's name to those that a file may have for it. A module keeps its `.weight` or `.bias`.
_WHOLE = {
    "embed_tokens": "token_embd",
    "lm_head": "output",
    "norm": "output_norm",
    "embedding_norm": "token_embd_norm",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
}
_IN_LAYER = {
    "input_layernorm": "attn_norm",
    "operator_norm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "ffn_norm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "self_attn.qkv_proj": "attn_qkv",
    **{f"self_attn.{each}_proj": f"attn_{each}" for each in "qkv"},
    **{f"self_attn.{each}_{norm}": f"attn_{each}_norm" for each in "qk" for norm in ("norm", "layernorm")},
    "self_attn.o_proj": "attn_output",
    "self_attn.out_proj": "attn_output",
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.gate_up_proj": "ffn_up",
    **{f"mlp.{each}_proj": f"ffn_{each}" for each in ("gate", "up", "down")},
    **{f"feed_forward.w{number}": f"ffn_{each}" for number, each in enumerate(("gate", "down", "up"), 1)},
    **dict.fromkeys(("mlp.gate", "mlp.router", "router.proj"), "ffn_gate_inp"),
    **{
        f"{parent}experts.{each}_proj{own}": f"ffn_{each}_exps.{kind}"
        for parent in ("", "mlp.")
        for each in ("gate", "up", "down", "gate_up")
        for own, kind in (("", "weight"), ("_bias", "bias"))
    },
    **{f"mlp.shared_expert.{each}_proj": f"ffn_{each}_shexp" for each in ("gate", "up", "down")},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    **{f"conv.{each}": f"shortconv.{each}" for each in ("conv", "in_proj", "out_proj")},
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}
# What some files store end to end: the whole, and which run of the part's own length it is in that.
_MERGED = {
    "attn_q": ("attn_qkv", 0),
    "attn_k": ("attn_qkv", -2),
    "attn_v": ("attn_qkv", -1),
    "attn_qkv": ("attn_qkv_gate", 0),
    "attn_gate": ("attn_qkv_gate", -1),
    "ssm_beta": ("ssm_beta_alpha", 0),
    "ssm_alpha": ("ssm_beta_alpha", -1),
}
_TURNS_NEIGHBOURS = ("llama", "granite", "smollm3")  # where a checkpoint pairs the halves of a head


class GgufTensors:
    def __init__(self, file: GgufFile, settings: Settings, repack: Repacker) -> None:
        self._file, self._settings, self._repack = file, settings, repack
        self._read, self._latest = set(ROPE_TENSORS), dict[str, Stored]()

    def __contains__(self, name: str) -> bool:
        return any(each in self._file.tensors for each, _ in _places(name))

    def read(self, name: str, *shape: int, stored: str | None = None) -> Stored:
        name, tensors = stored or name, self._file.tensors
        if name not in self:
            wanted = next((each for each, _ in _places(name)), name)
            raise ModelError(f"'{self._file.path}' has no tensor {wanted!r}")
        if name not in self._latest:  # so that a tied matrix is one object
            tensor, run = next((tensors[each], run) for each, run in _places(name) if each in tensors)
            self._read.add(tensor.name)
            self._latest = {name: self._original(name, self._values(tensor, shape, run))}
            self.drop_pages()
        return self._latest[name]

    def read_bytes(self, name: str, *shape: int) -> NDArray[np.uint8]:
        raise ModelError(f"'{self._file.path}' has no tensor {name!r}")

    def drop_pages(self) -> None:
        self._file.drop_pages()

    def unread(self) -> dict[str, str]:
        unread = {}
        for name in sorted(self._file.tensors.keys() - self._read):
            if not (found := re.fullmatch(r"blk\.(\d+)\.(attn_[kv](?=[._]))?.*", name, re.DOTALL)):
                raise UnsupportedError(f"'{self._file.path}' has a tensor {name!r}, which is not supported")
            unread[f"layers.{found[1]}.self_attn.{found[2][-1]}_{name}" if found[2] else name] = name
        return unread

    def _values(self, tensor: ReaderTensor, shape: tuple[int, ...], run: int | None) -> Stored:
        """Files drop the axes of size 1. A quantised tensor is a matrix of its last axis."""
        kind, data, own = tensor.tensor_type.name, np.asarray(tensor.data), tensor.shape.tolist()[::-1]
        if run is not None:
            data = data[run * shape[0] :][: shape[0]]
            own[0] = len(data) if own[0] > shape[0] else own[0] + 1
        if [size for size in own if size != 1] != [size for size in shape if size != 1]:
            raise ModelError(
                f"'{self._file.path}': the tensor {tensor.name!r} has the shape "
                f"{tuple(tensor.shape.tolist()[::-1])}, but the metadata implies {shape}"
            )
        if kind in FLOAT_TYPES:
            return data.view(FLOAT_TYPES[kind].numpy).reshape(shape)
        if kind.lower() not in FORMATS:
            raise UnsupportedError(
                f"'{self._file.path}': the tensor {tensor.name!r} is stored as {kind}, and only "
                f"{', '.join([*FLOAT_TYPES, *map(str.upper, FORMATS)])} are supported"
            )
        coded = self._repack(FORMATS[kind.lower()], data.reshape(-1, data.shape[-1]))
        return coded if len(shape) > 1 else coded.astype(np.float32)[0]

    def _original(self, name: str, values: Stored) -> Stored:
        """Undoes what llama.cpp's converter does."""
        settings = self._settings
        if ".linear_attn." in name:
            return self._in_groups(name, values)
        if name.endswith("norm.weight") and settings.norm_offset:
            return values.astype(np.float32) - np.float32(settings.norm_offset)
        is_turned = re.search(r"\.[qk]_proj\.", name)
        if is_turned and self._file.metadata.get("general.architecture") in _TURNS_NEIGHBOURS:
            return values[
                np.arange(len(values)).reshape(-1, settings.head_width // 2, 2).swapaxes(1, 2).ravel()
            ]
        return values

    def _in_groups(self, name: str, values: Stored) -> Stored:
        """In a file, the heads of values take those of keys in turn."""
        sizes = self._settings.recurrence
        assert sizes is not None

        def order(count: int, first: int = 0) -> NDArray[Any]:
            own = np.arange(first, count).reshape(sizes.sharing, sizes.heads, -1).swapaxes(0, 1)
            return np.concatenate([np.arange(first), own.ravel()])

        if name.endswith("A_log") and not isinstance(values, Coded):
            with np.errstate(all="ignore"):
                values = np.log(-values.astype(np.float32))
        if sizes.sharing == 1 or ".norm." in name:
            return values
        if ".out_proj." in name:
            return values[:, order(values.shape[1])]
        has_keys = ".conv1d." in name or ".in_proj_qkv." in name
        return values[order(len(values), 2 * sizes.heads * sizes.key_width * has_keys)]


def _places(name: str) -> list[tuple[str, int | None]]:
    """Each tensor that may hold `name`, with its run there if that holds others too."""
    found = re.fullmatch(r"(?:layers\.(\d+)\.)?(.*?)(\.weight|\.bias)?", name)
    assert found is not None
    layer, module, kind = found.groups("")
    names = (_IN_LAYER if layer else _WHOLE).get(module, "").split()
    places: list[tuple[str, int | None]] = [(each, None) for each in names]
    places += [_MERGED[each] for each in names if each in _MERGED]
    return [(f"blk.{layer}.{each}{kind}" if layer else each + kind, run) for each, run in places]
