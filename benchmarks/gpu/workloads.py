"""What is raced: models built from their configurations with random weights, and one large product."""

from typing import Any

import torch


class Product(torch.nn.Module):
    def forward(self, a: Any, b: Any) -> Any:
        return torch.matmul(a, b)


class FirstOutput(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Any) -> Any:
        return self.model(x)[0]


def workload(name: str, small: bool) -> tuple[Any, tuple[Any, ...]]:
    """A module on the CPU, and its arguments. The defaults of `transformers` are the published models."""
    torch.manual_seed(0)
    if name == "matmul":
        size = 128 if small else 4096
        return Product(), tuple(torch.randn(size, size).bfloat16() for _ in range(2))
    import transformers

    layers = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 64}
    side = 32 if small else 224
    x = torch.randn(1, 3, side, side)
    if name == "resnet50":
        sizes = {"depths": [1], "hidden_sizes": [32], "embedding_size": 16} if small else {}
        model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000, **sizes))
        _calibrate(model, torch.randn(4, 3, side, side))
    elif name == "vit":
        config = transformers.ViTConfig(num_labels=1000, image_size=side, **(layers if small else {}))
        model = transformers.ViTForImageClassification(config)
    else:
        config = transformers.BertConfig(**({**layers, "vocab_size": 100} if small else {}))
        model = transformers.BertModel(config, add_pooling_layer=False)
        x = torch.randint(config.vocab_size, (1, 16 if small else 128))
    return FirstOutput(model).eval(), (x,)


def _calibrate(model: Any, images: Any) -> None:
    """Give the batch norms statistics, and damp each residual branch, or rounding errors would snowball."""
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
            torch.nn.init.constant_(module.weight, 0.1 if name.endswith("layer.2.normalization") else 1)
    with torch.no_grad():
        model.train()(images)
