"""LoRA adapters, against PEFT."""

import json
import shutil
from importlib.util import find_spec

import numpy as np
import pytest
from safetensors.numpy import save_file

import tensmith
from tensmith import llm
from tests.llm.checkpoints import random_ids, relative_error, small_config, write_checkpoint
from tests.system import require

IDS = random_ids(9)


def train(base, folder, **settings):
    """Saves a random adapter, and gives PEFT's logits with it."""
    require(find_spec("peft"), "peft is not installed")
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, **settings)).eval()
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter += torch.randn_like(parameter) / 10
        model.save_pretrained(folder)
        return model(torch.tensor([IDS])).logits[0].numpy()


@pytest.mark.llm
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("config", "settings", "workers"),
    [
        ({}, {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {r"1\.mlp.up_proj": 2}}, 2),
        ({}, {"target_modules": ["v_proj"], "use_dora": True, "modules_to_save": ["lm_head"]}, 1),
        ({"tie_word_embeddings": True}, {"target_modules": ["embed_tokens"], "lora_alpha": 3}, 1),
        ({"model_type": "gpt2"}, {"target_modules": ["c_attn", "c_proj"], "bias": "lora_only"}, 1),
    ],
)
def test_an_adapter_is_merged(tmp_path, config, settings, workers):
    base = write_checkpoint(tmp_path / "base", small_config(**config))
    expected = train(base, tmp_path / "adapter", **settings)
    with llm.load(base, adapter=tmp_path / "adapter", workers=workers) as model:
        assert relative_error(model.logits(IDS), expected) < 2e-5


@pytest.mark.llm
def test_one_beside_its_base_applies_and_is_part_of_the_caches_key(tmp_path):
    base = write_checkpoint(tmp_path / "base", small_config(num_hidden_layers=1))
    for alpha in (2, 16):
        expected = train(base, tmp_path / "adapter", target_modules=["q_proj"], lora_alpha=alpha)
        shutil.copytree(tmp_path / "adapter", base, dirs_exist_ok=True)
        with llm.load(base) as model:
            assert relative_error(model.logits(IDS), expected) < 2e-5
        (base / "adapter_config.json").unlink()
    with pytest.raises(tensmith.ModelError, match="only an adapter"):
        llm.load(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("settings", "module", "message"),
    [
        ({"peft_type": "IA3"}, "q_proj", "adapter_config.json: peft_type.*IA3"),
        ({"init_lora_weights": "pissa"}, "q_proj", "pissa"),
        ({"alora_invocation_tokens": [1]}, "q_proj", "alora_invocation_tokens"),
        ({"rank_pattern": {"(": 2}}, "q_proj", "rank_pattern must be keyed by regular expressions"),
        ({"r": 2}, "q_proj", r"lora_A.weight' has the shape \(8, 48\), but adapter_config.json implies"),
        ({}, "query", "query.lora_A.weight', for which this model has no use"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tmp_path, settings, module, message):
    write_checkpoint(tmp_path, small_config())
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", **settings}))
    name, a = f"base_model.model.model.layers.0.self_attn.{module}", np.zeros((8, 48), np.float32)
    save_file(
        {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": a.T.copy()},
        tmp_path / "adapter_model.safetensors",
    )
    with pytest.raises(tensmith.TensmithError, match=message):
        llm.load(tmp_path)
