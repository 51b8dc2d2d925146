"""Writes one benchmark model as an ONNX file: `python -m benchmarks.export NAME FILE`."""

import shutil
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download

from benchmarks import export_dynamic, varied
from benchmarks.models import QUANTISED, feeds
from benchmarks.yardsticks import quantise_statically

PUBLISHED = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}


class FirstOutput(torch.nn.Module):
    """Gives a `transformers` model positional inputs and one tensor as its output."""

    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.names, inputs)))[0]


def mobilenet() -> Any:
    """MobileNetV2 with seeded weights, and batch norms calibrated so that activations keep their scale."""
    torch.manual_seed(0)
    config = transformers.MobileNetV2Config(tf_padding=False, num_labels=1000)
    model = transformers.MobileNetV2ForImageClassification(config)
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.Linear):
            torch.nn.init.kaiming_normal_(module.weight)
        elif isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None  # a plain average over the calibration batch
    with torch.no_grad():
        model.train()(torch.randn(8, 3, 224, 224))
    return model


def pytorch_model(name: str) -> Any:
    match name:
        case "resnet50" | "resnet50-batch8":
            return transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
        case "mobilenetv2":
            return mobilenet()
        case "bert":
            return transformers.BertModel.from_pretrained("google-bert/bert-base-uncased")
        case "vit":
            return transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
        case "gpt2":
            return transformers.GPT2LMHeadModel.from_pretrained("openai-community/gpt2", use_cache=False)
        case "whisper":
            return transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    raise ValueError(f"unknown model {name!r}")


def export(name: str, file: Path) -> None:
    partial = file.with_suffix(".partial.onnx")
    if name in PUBLISHED:
        shutil.copyfile(hf_hub_download(*PUBLISHED[name]), partial)
    elif name in varied.NAMES:
        export_dynamic.export(name, partial)
    elif name in QUANTISED:
        quantise_statically(QUANTISED[name], partial)
    else:
        inputs = feeds(name)
        module = FirstOutput(pytorch_model(name), list(inputs)).eval()
        arguments = tuple(torch.from_numpy(array) for array in inputs.values())
        torch.onnx.export(
            module, arguments, partial, input_names=list(inputs), output_names=["output"], external_data=False
        )
    partial.replace(file)


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]))
