"""`transformers` in float32."""

import json
from importlib.util import find_spec

from tests.system import require


def _libraries():
    require(find_spec("transformers") and find_spec("torch"), "transformers is not installed")
    import torch
    import transformers

    torch.ones(1).cos()  # if two threads share a process's first, one of them is sometimes inexact
    return torch, transformers


def empty_model(folder):
    """The modules that a folder's config asks for, with no memory behind their tensors."""
    torch, transformers = _libraries()
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))


def save_random_model(folder, config, dtype="float32"):
    """The tensors that `transformers` gives a config, under the config as it is written."""
    torch, transformers = _libraries()
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    for parameter in model.requires_grad_(False).parameters():
        parameter.normal_(float(parameter.ndim == 1 and parameter.mean() == 1), 0.2)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def from_mxfp4(blocks, scales):
    torch, _ = _libraries()
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(*map(torch.tensor, (blocks, scales)), dtype=torch.float32).numpy()


class Oracle:
    def __init__(self, folder):
        self._torch, transformers = _libraries()
        self._model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=self._torch.float32, attn_implementation="eager", output_loading_info=True
        )
        assert not report["missing_keys"]

    def tensors(self):
        return {name: each.numpy().copy() for name, each in self._model.state_dict().items()}

    def logits(self, ids):
        with self._torch.no_grad():
            return self._model(self._torch.tensor([ids])).logits[0].numpy()

    def would_choose(self, prompt, ids):
        """The greedy choice after the prompt and each prefix of `ids`. If that is `ids`, they are greedy."""
        return self.logits([*prompt, *ids[:-1]])[len(prompt) - 1 :].argmax(-1).tolist()
