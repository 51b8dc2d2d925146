"""Exports the models whose sizes are all left open: Whisper's decoder, T5 and DETR."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.export import Dim
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from benchmarks import varied

DETR = "facebook/detr-resnet-50"
WHISPER = "openai/whisper-tiny"
_RESNET_NAMES = (  # as timm has them, and as transformers does
    (r"model\.conv1", "model.embedder.embedder.convolution"),
    (r"model\.bn1", "model.embedder.embedder.normalization"),
    (r"model\.layer(\d)", lambda found: f"model.encoder.stages.{int(found[1]) - 1}.layers"),
    (r"\.conv(\d)", lambda found: f".layer.{int(found[1]) - 1}.convolution"),
    (r"\.bn(\d)", lambda found: f".layer.{int(found[1]) - 1}.normalization"),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
)


class WhisperListener(torch.nn.Module):
    """From a spectrogram to the keys and values by which each layer of the decoder attends to it."""

    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.WhisperModel.from_pretrained(WHISPER)

    def forward(self, input_features: torch.Tensor) -> Any:
        heard = self.model.encoder(input_features)[0]
        return [
            project(heard).unflatten(2, (varied.WHISPER_HEADS, -1)).transpose(1, 2)
            for layer in self.model.decoder.layers
            for project in (layer.encoder_attn.k_proj, layer.encoder_attn.v_proj)
        ]


class WhisperDecoder(torch.nn.Module):
    """Gives the logits of some more tokens, and the cache with those added."""

    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)

    def forward(self, input_ids: torch.Tensor, past: list[torch.Tensor], heard: list[torch.Tensor]) -> Any:
        own, cross = DynamicCache(), DynamicCache()
        for cache, flat in ((own, past), (cross, heard)):
            for layer, (keys, values) in enumerate(zip(flat[::2], flat[1::2])):
                cache.update(keys, values, layer)
        unread = heard[0].transpose(1, 2).flatten(2)  # only its presence matters, once the cache is filled
        hidden = self.model.model.decoder(
            input_ids, encoder_hidden_states=unread, past_key_values=EncoderDecoderCache(own, cross)
        )[0]
        return self.model.proj_out(hidden), *(x for layer in own.layers for x in (layer.keys, layer.values))


class T5(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.T5ForConditionalGeneration.from_pretrained(
            "google-t5/t5-small",
            attn_implementation="eager",  # the export of the fused form fails on a view
        )

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, decoder_ids: torch.Tensor) -> Any:
        return self.model(ids, mask, decoder_ids, use_cache=False).logits


class Detr(torch.nn.Module):
    """With the ResNet of `transformers` as its backbone, so that `timm` is not needed."""

    def __init__(self) -> None:
        super().__init__()
        backbone = transformers.ResNetConfig(out_features=["stage1", "stage2", "stage3", "stage4"])
        weights = {}
        for name, weight in load_file(hf_hub_download(DETR, "model.safetensors")).items():
            for pattern, replacement in _RESNET_NAMES if "backbone" in name else ():
                name = re.sub(pattern, replacement, name)
            weights[name] = weight
        config = transformers.DetrConfig(backbone_config=backbone, num_labels=91)
        self.model, report = transformers.DetrForObjectDetection.from_pretrained(
            None, config=config, state_dict=weights, output_loading_info=True
        )
        if report["missing_keys"]:
            raise ValueError(f"DETR's checkpoint lacks {sorted(report['missing_keys'])}")

    def forward(self, pixel_values: torch.Tensor) -> Any:
        found = self.model(pixel_values)
        return found.logits, found.pred_boxes


def export(name: str, file: Path) -> None:
    inputs = next(varied.cases(name))
    arguments: Any = tuple(map(torch.from_numpy, inputs.values()))
    module: torch.nn.Module
    options: dict[str, Any] = {}
    match name:
        case "whisper-listener":
            module, outputs = WhisperListener(), varied.cache_names("heard")
        case "whisper-decoder":
            module, outputs = WhisperDecoder(), ["logits", *varied.cache_names("present")]
            arguments, batch = (arguments[0], list(arguments[1:9]), list(arguments[9:])), Dim("batch")
            sizes = {0: batch, 1: Dim("t")}, [{0: batch, 2: Dim("p")}] * 8, [{0: batch}] * 8
            options = {"dynamic_shapes": sizes}
        case "t5":
            module, outputs = T5(), ["logits"]
            axes = ({0: "batch", 1: length} for length in ("source", "source", "target"))
            options = _traced(dict(zip(inputs, axes)))
        case _:
            module, outputs = Detr(), ["logits", "boxes"]
            options = _traced({"pixel_values": {2: "height", 3: "width"}})
    torch.onnx.export(
        module.eval(),
        arguments,
        file,
        input_names=list(inputs),
        output_names=outputs,
        external_data=False,
        **options,
    )


def _traced(axes: dict[str, dict[int, str]]) -> dict[str, Any]:
    """The older exporter, which is much the quicker with open sizes, and wrote most published files."""
    return {"dynamo": False, "dynamic_axes": axes, "opset_version": 17}
