"""The programs that `benchmarks.pytorch` times. Each takes a function that compiles a module's `forward`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from benchmarks.engines import Run
from benchmarks.models import feeds

Compile = Callable[[Any], Any]
PROMPT_TOKENS, NEW_TOKENS = 16, 32


class Recommender(nn.Module):
    """Scores a candidate item from a user's history and some dense features."""

    def __init__(self, items: int = 1_000_000, width: int = 64, features: int = 13) -> None:
        super().__init__()
        self.table = nn.Embedding(items, width)
        self.bottom = nn.Sequential(nn.Linear(features, 128), nn.ReLU(), nn.Linear(128, width), nn.ReLU())
        self.top = nn.Sequential(
            nn.Linear(4 * width, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 1)
        )

    def forward(self, history: Any, candidate: Any, features: Any) -> Any:
        user, item = self.table(history).mean(1), self.table(candidate)
        return self.top(torch.cat([user, item, user * item, self.bottom(features)], 1)).sigmoid()


class LanguageModel(nn.Module):
    def __init__(self, words: int = 1000, width: int = 128, layers: int = 2, dropout: float = 0.1) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout, "gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers)

    def forward(self, tokens: Any, labels: Any) -> Any:
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        logits = self.head(self.encoder(self.embedding(tokens), mask, is_causal=True))
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def _inference(module: Any, compile_: Compile, *arguments: Any) -> Run:
    torch.set_grad_enabled(False)
    forward = compile_(module.eval().forward)
    return lambda: forward(*arguments).numpy()


def _pretrained(name: str, compile_: Compile) -> Run:
    from benchmarks.export import FirstOutput, pytorch_model

    inputs = feeds(name)
    module = FirstOutput(pytorch_model(name), list(inputs))
    return _inference(module, compile_, *map(torch.from_numpy, inputs.values()))


def _recommender(compile_: Compile) -> Run:
    history, candidate = torch.randint(1_000_000, (256, 20)), torch.randint(1_000_000, (256,))
    return _inference(Recommender(), compile_, history, candidate, torch.randn(256, 13))


def _generate(compile_: Compile) -> Run:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    model.forward = compile_(model.forward)
    prompt = torch.randint(1000, (1, PROMPT_TOKENS))
    options = {
        "min_new_tokens": NEW_TOKENS,
        "max_new_tokens": NEW_TOKENS,
        "do_sample": False,
        "pad_token_id": 0,
    }
    return lambda: model.generate(prompt, attention_mask=torch.ones_like(prompt), **options).numpy()


def _training(dropout: float, compile_: Compile) -> Run:
    """One step: forward, backward and AdamW, which is not compiled. It gives the loss."""
    module, text = LanguageModel(dropout=dropout), torch.randint(1000, (16, 65))
    forward, optimiser = compile_(module.forward), torch.optim.AdamW(module.parameters())

    def step() -> Any:
        optimiser.zero_grad()
        loss = forward(text[:, :-1], text[:, 1:])
        loss.backward()
        optimiser.step()
        return loss.detach().numpy()

    return step


WORKLOADS: dict[str, Callable[[Compile], Run]] = {
    "resnet50": lambda compile_: _pretrained("resnet50", compile_),
    "bert": lambda compile_: _pretrained("bert", compile_),
    "recommender": _recommender,
    "generate": _generate,
    "training": lambda compile_: _training(0.0, compile_),
    "training-dropout": lambda compile_: _training(0.1, compile_),
}
