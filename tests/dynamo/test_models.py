"""Small random instances of published architectures, against eager PyTorch: `make test-torch-models`."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.torch_models

ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
TEXT = {**ENCODER, "vocab_size": 99, "pad_token_id": 0}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 8}
BOTH_SIDES = {
    "vocab_size": 99,
    "d_model": 32,
    "pad_token_id": 0,
    "decoder_start_token_id": 1,
    **{
        f"{side}_{name}": n
        for side in ("encoder", "decoder")
        for name, n in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
    },
}
T5 = {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}


def text():
    """The first row is padded on the left."""
    mask = torch.ones(2, 9, dtype=torch.int64)
    mask[0, :2] = 0
    return {"input_ids": torch.randint(3, 99, (2, 9)) * mask, "attention_mask": mask}


def image():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def speech():
    return {"input_features": torch.randn(2, 8, 40), "decoder_input_ids": torch.randint(99, (2, 5))}


ENCODERS = {
    "bert": (TEXT, text),
    "deberta-v2": (
        {**TEXT, "relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8},
        text,
    ),
    "modernbert": ({**TEXT, "local_attention": 4}, text),
    "vit": ({**ENCODER, "image_size": 32, "patch_size": 8}, image),
    "swin": (
        {"image_size": 32, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4},
        image,
    ),
    "segformer": ({"depths": [1] * 4, "hidden_sizes": [8, 16, 20, 32], "sr_ratios": [4, 2, 1, 1]}, image),
    "whisper": ({**BOTH_SIDES, "num_mel_bins": 8, "max_source_positions": 20}, speech),
    "wav2vec2": (
        {
            **ENCODER,
            "conv_dim": [16, 16],
            "conv_stride": [5, 2],
            "conv_kernel": [10, 3],
            "num_conv_pos_embeddings": 16,
        },
        lambda: {"input_values": torch.randn(2, 400)},
    ),
}
GENERATORS = {
    "gpt2": {"vocab_size": 99, "n_embd": 32, "n_layer": 2, "n_head": 4},
    "llama": DECODER,
    "gemma2": {**DECODER, "sliding_window": 6},
    "mixtral": {**DECODER, "num_local_experts": 4},
    "bloom": {"vocab_size": 99, "hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mamba": {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "t5": {**T5, "decoder_start_token_id": 0},
    "bart": BOTH_SIDES,
}
TIMM = {
    "test_resnet": {},
    "test_efficientnet": {},
    "test_convnext": {},
    "test_nfnet": {},
    "test_byobnet": {},
    "mobilenetv3_small_050": {},
    "mobilevit_xxs": {},
    "poolformer_s12": {},
    "mixer_s32_224": {"img_size": 64},
}


def assert_same(found, expected):
    pairs = [
        (x, y) for x, y in zip(tree_leaves(found), tree_leaves(expected), strict=True) if torch.is_tensor(y)
    ]
    assert pairs
    for x, y in pairs:
        torch.testing.assert_close(x, y, rtol=1e-4, atol=1e-4 * y.abs().max().item())


def build(kind, name, settings):
    import transformers

    config = transformers.AutoConfig.for_model(name, **settings, initializer_range=0.2)
    return getattr(transformers, kind).from_config(config).eval()


@pytest.mark.parametrize("name", ENCODERS)
@torch.no_grad()
def test_an_encoder_matches(name):
    settings, make_inputs = ENCODERS[name]
    model, inputs = build("AutoModel", name, settings), make_inputs()
    assert_same(torch.compile(model, backend="tensmith")(**inputs), model(**inputs))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in GENERATORS),
        ("gpt2", {"do_sample": True}),
        ("gpt2", {"num_beams": 2}),
        ("llama", {"cache_implementation": "static"}),
    ],
    ids=str,
)
def test_generate_gives_the_same_tokens(name, options):
    kind = "AutoModelForSeq2SeqLM" if name in ("t5", "bart") else "AutoModelForCausalLM"
    model, inputs = build(kind, name, GENERATORS[name]), text()

    def generate():
        torch.manual_seed(1)
        lengths = {"min_new_tokens": 6, "max_new_tokens": 6, "pad_token_id": 0}
        return model.generate(
            **inputs, **lengths, **options, output_logits=True, return_dict_in_generate=True
        )

    expected = generate()
    model.forward = torch.compile(model.forward, backend="tensmith")
    found = generate()
    assert found.sequences.tolist() == expected.sequences.tolist()
    assert_same(found.logits, expected.logits)


@pytest.mark.parametrize("name", TIMM)
@torch.no_grad()
def test_a_timm_model_matches(name):
    import timm

    model, x = timm.create_model(name, **TIMM[name]), torch.randn(2, 3, 64, 64)
    for parameter in model.parameters():  # some start at zero, and would hide whole branches
        parameter.add_(torch.randn_like(parameter), alpha=0.05)
    for _ in range(10):  # for the batch norms' statistics
        model.train()(torch.randn(4, 3, 64, 64))
    model.eval()
    assert_same(torch.compile(model, backend="tensmith")(x), model(x))
