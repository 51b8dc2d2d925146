"""GGUF's types of block, and files that are damaged or unusual."""

import struct
from contextlib import closing

import gguf
import huggingface_hub
import numpy as np
import pytest

import tensmith
from tensmith import lang, llm
from tensmith.backends.cpu.passes import prepare_linear
from tensmith.base.host import host_target
from tensmith.ir.expr.dots import BYTE_PAIRS, INT16_PAIRS, MIXED_BYTES, SIGNED_BYTES
from tensmith.llm.checkpoint import Checkpoint, locate
from tensmith.llm.coded import Coded, Repacker
from tensmith.llm.engine import open_engine
from tensmith.llm.matrices import Matrix
from tensmith.llm.text_format import TextFormat, end_ids
from tensmith.ops.block_formats import FORMATS
from tests.backends.cpu.kernels.quantised.test_linear import rounded
from tests.llm.checkpoints import random_ids, random_tensors, relative_error, small_config, write_checkpoint
from tests.llm.oracle import Oracle

TYPES = gguf.GGMLQuantizationType
SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "num_key_value_heads": 2}
CONFIG = small_config("qwen2", **SIZES, num_hidden_layers=1, tie_word_embeddings=True)


def random_blocks(name, rows, columns):
    """Any bytes whose values are of an ordinary size, and those values as the `gguf` package decodes them."""
    form, rng = FORMATS[name], np.random.default_rng([rows, columns])
    blocks = rng.integers(256, size=(rows * columns // form.elements, form.size), dtype=np.uint8)
    while True:
        with np.errstate(all="ignore"):
            values = gguf.dequantize(blocks, TYPES[name.upper()])
            peaks = np.abs(values).max(1)
        if not (unfit := ~((peaks > 0.05) & (peaks < 0.3))).any():
            return blocks.reshape(rows, -1), values.reshape(rows, columns)
        blocks[unfit] = rng.integers(256, size=(unfit.sum(), form.size), dtype=np.uint8)
        if (~unfit).sum() > 40:
            blocks = blocks[~unfit][rng.integers((~unfit).sum(), size=len(blocks))]


def write(path, kinds=None, changes=None, tensors=None, **options):
    """Gives the tensors as a checkpoint would have them. `kinds` maps a part of a name to its type."""
    tensors, names = tensors or random_tensors(CONFIG), gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 1)
    metadata = {
        "qwen2.block_count": 1,
        "qwen2.context_length": 1100,
        "qwen2.embedding_length": 256,
        "qwen2.feed_forward_length": 768,
        "qwen2.attention.head_count": 4,
        "qwen2.attention.head_count_kv": 2,
        "qwen2.attention.layer_norm_rms_epsilon": 1e-6,
    } | (changes or {})
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", "qwen2"), **options)
    for key, value in metadata.items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, values in tensors.items():
        own = names.get_name(name, (".weight", ".bias")) or name
        if kind := next(
            (kind for part, kind in (kinds or {}).items() if part in name and values.ndim > 1), None
        ):
            blocks, tensors[name] = random_blocks(kind, *values.shape)
            writer.add_tensor(own, blocks, raw_dtype=TYPES[kind.upper()])
        else:
            writer.add_tensor(own, values)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        step()
    writer.close()
    return tensors


def repacked(name, rows, columns):
    blocks, values = random_blocks(name, rows, columns)
    with Repacker() as repack:
        return repack(FORMATS[name], blocks), values


@pytest.mark.parametrize(
    ("name", "dot"),
    [
        ("q4_k", MIXED_BYTES),
        ("q6_k", BYTE_PAIRS),
        *(
            pytest.param(*pair, marks=pytest.mark.llm)
            for pair in [
                *((name, None) for name in FORMATS),
                *(
                    (name, dot)
                    for name in ("q5_k", "q3_k")
                    for dot in (BYTE_PAIRS, INT16_PAIRS, SIGNED_BYTES)
                ),
                ("q6_k", INT16_PAIRS),
            ]
        ),
    ],
    ids=str,
)
def test_blocks_keep_their_own_values_in_products_and_as_a_table(monkeypatch, name, dot):
    coded, values = repacked(name, 37, 512)
    dot = dot or prepare_linear.integer_dot(coded.coding, host_target())
    monkeypatch.setattr(prepare_linear, "integer_dot", lambda *_: dot)  # spelled out, if the CPU lacks it
    monkeypatch.setenv("TENSMITH_CACHE_MB", "0")
    x, ids, matrix = lang.var("x", ("rows", 512)), lang.var("ids", (37,), "int64"), Matrix(coded, None)
    with tensmith.compile(lang.function([x, ids], (matrix.times(x), matrix.rows(ids)))) as model:
        for count in (1, 3, 29):
            rows = np.random.default_rng(count).standard_normal((count, 512), np.float32)
            rows[0] = 1  # whose sums are the largest
            y, table = model.run({"x": rows, "ids": np.arange(37)})
            levels = rounded(rows, coded.coding.block, 127 if dot.length == 4 else 32767)
            assert relative_error(y, levels @ values.T) < 1e-5
    np.testing.assert_array_equal(table, values)


@pytest.mark.parametrize(("start", "stop", "span"), [(256, 512, 256), (64, 448, 64), (8, 72, None)])
def test_columns_stay_quantised_unless_a_block_is_cut(start, stop, span):
    coded, values = repacked("q6_k", 3, 512)
    part = coded[1:][:, start:stop]
    assert (part.coding.super_block if isinstance(part, Coded) else None) == span
    np.testing.assert_array_equal(part.astype(np.float32), values[1:, start:stop])


@pytest.mark.parametrize(
    ("workers", "weights"),
    [
        pytest.param(1, "native", marks=pytest.mark.llm),
        pytest.param(1, "int8", marks=pytest.mark.llm),
        pytest.param(2, "native", marks=pytest.mark.distributed),
    ],
)
def test_a_mixture_of_types_matches_transformers_on_its_values(tmp_path, workers, weights):
    kinds = {"v_proj": "q6_k", "embed": "q8_0", "o_proj": "q5_k", "up_proj": "q5_0", "_proj": "q4_k"}
    tensors, ids = write(tmp_path / "model.gguf", kinds), random_ids(40)
    expected = Oracle(write_checkpoint(tmp_path / "floats", CONFIG, tensors)).logits(ids)
    with closing(open_engine(tmp_path / "model.gguf", workers=workers, weights=weights)) as engine:
        assert (
            relative_error(engine.logits(ids), expected) < 0.06
        )  # as for int8, whose rounding of inputs it shares
        assert engine.weight_bytes < 1.15 * (tmp_path / "model.gguf").stat().st_size


def test_a_file_that_is_cut_anywhere_is_refused_by_name(tmp_path):
    write(path := tmp_path / "cut.gguf", changes={"tokenizer.ggml.tokens": ["a", "bc"] * 20})
    whole = path.read_bytes()
    for size in [*range(0, 1900, 13), len(whole) // 2, len(whole) - 1]:
        path.write_bytes(whole[:size])
        with pytest.raises(tensmith.ModelError, match=r"cut\.gguf' is (truncated|not a GGUF)"):
            llm.load(path)


def test_damage_to_the_header_gives_no_other_kind_of_error(tmp_path):
    write(path := tmp_path / "model.gguf", changes={"tokenizer.ggml.tokens": ["a", "bc"] * 20})
    whole, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(300):
        with path.open("r+b") as file:
            file.write(whole[:2000])
            file.seek(rng.integers(1500))
            file.write(rng.bytes(rng.integers(1, 9)))
        try:
            Checkpoint(path)
        except (tensmith.ModelError, tensmith.UnsupportedError):
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("changes", "error", "named"),
    [
        ({"general.architecture": "bert"}, tensmith.UnsupportedError, 'general.architecture = "bert"'),
        ({"general.type": "adapter"}, tensmith.UnsupportedError, "general.type"),
        ({"qwen2.attention.causal": False}, tensmith.UnsupportedError, "qwen2.attention.causal"),
        ({"qwen2.block_count": None}, tensmith.ModelError, "qwen2.block_count must be"),
        ({"qwen2.embedding_length": 128}, tensmith.ModelError, r"has the shape \(256,\), but the metadata"),
        ({"qwen2.attention.head_count": [4, 4], "qwen2.block_count": 3}, tensmith.ModelError, "head_count"),
        ({"prism.hadamard.version": 1}, tensmith.UnsupportedError, "prism.hadamard"),
        ({"qwen2.expert_group_count": 4}, tensmith.UnsupportedError, "expert_group_count"),
        ({"split.count": 2}, tensmith.ModelError, "one of 2 parts"),
    ],
)
def test_metadata_that_does_not_fit_is_named(tmp_path, changes, error, named):
    write(tmp_path / "odd.gguf", changes=changes)
    with pytest.raises(error, match=rf"odd\.gguf.*{named}"):
        llm.load(tmp_path / "odd.gguf")


def test_so_are_tensors(tmp_path):
    path, tensors = tmp_path / "odd.gguf", random_tensors(CONFIG)
    for extra in ("blk.0.attn_q.scale", "cls.weight"):
        write(path, tensors=tensors | {extra: np.ones(1, np.float32)})
        with pytest.raises(tensmith.UnsupportedError, match=extra):
            llm.load(path)
    write(path, tensors={name: each for name, each in tensors.items() if "up_proj" not in name})
    with pytest.raises(tensmith.ModelError, match=r"has no tensor 'blk\.0\.ffn_up\.weight'"):
        llm.load(path)
    write(path)
    entry = b"token_embd.weight" + struct.pack("<IQQ", 2, 256, 101)
    whole = path.read_bytes()
    for kind, named in ((TYPES.IQ2_XS, "stored as IQ2_XS"), (200, "of type 200")):
        path.write_bytes(whole.replace(entry + bytes(4), entry + struct.pack("<I", kind)))
        with pytest.raises(tensmith.UnsupportedError, match=named):
            llm.load(path)


def test_an_unknown_way_to_cut_words_is_not_guessed(tmp_path):
    own = {"model": "gpt2", "pre": "novel", "tokens": ["a", "b", "ab"], "merges": ["a b"]}
    write(path := tmp_path / "model.gguf", changes={f"tokenizer.ggml.{key}": x for key, x in own.items()})
    with pytest.raises(tensmith.UnsupportedError, match=r'tokenizer\.ggml\.pre = "novel"'):
        TextFormat(path)


def test_a_file_may_normalise_its_text_and_suppress_tokens(tmp_path):
    own = {"model": "gpt2", "pre": "qwen2", "tokens": ["Ã", "©", "Ã©", "e"], "merges": ["Ã ©"]}
    own |= {"normalizer.nfc": True, "suppress_tokens": [3, 1000]}
    write(path := tmp_path / "model.gguf", changes={f"tokenizer.ggml.{key}": x for key, x in own.items()})
    assert TextFormat(path).encode("e\u0301") == [2] and Checkpoint(path).suppressed_ids() == (3,)


def text_format_of(path, template, **own):
    own |= {"tokens": ["<unk>", "<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>", "a", "aa"]}
    own |= {"token_type": [2, 3, 3, 1, 1, 1, 1], "merges": ["a a"], "add_space_prefix": False}
    changes = {f"tokenizer.ggml.{key}": x for key, x in own.items()}
    write(path, changes=changes | {"tokenizer.chat_template": template})
    return TextFormat(path)


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
@pytest.mark.parametrize("escapes", [False, True])
def test_a_chat_has_one_first_token_and_the_marks_of_its_turns(tmp_path, start, escapes):
    template = start + "<start_of_turn>{{ messages[0].content }}<end_of_turn>"
    text = text_format_of(path := tmp_path / "model.gguf", template, model="llama")
    text.escapes = escapes
    assert text.encode_chat(text.render_chat([{"role": "user", "content": "a"}], {})) == [1, 3, 5, 4]
    assert end_ids(path) == {2, 4}


@pytest.mark.parametrize(("model", "ids"), [("llama", [5]), ("gemma4", [1, 5])])
def test_only_gemma4_has_a_first_token_against_its_files_word(tmp_path, model, ids):
    text = text_format_of(tmp_path / "model.gguf", "a", model=model, bos_token_id=1, add_bos_token=False)
    assert text.encode("a") == text.encode_chat("a") == ids


def test_every_part_is_fetched_from_the_hub_once(tmp_path, monkeypatch):
    repository, asked = tmp_path / "models--owner--model", []
    for folder in ("refs", "snapshots/c0ffee/q4"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text("c0ffee")

    def download(name, file, revision=None):
        asked.append((name, file, revision))
        (repository / "snapshots/c0ffee" / file).touch()
        return repository / "snapshots/c0ffee" / file

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    first, second = (f"q4/m-0000{number}-of-00002.gguf" for number in (1, 2))
    assert {locate(f"hf://owner/model/{name}") for name in (second, first)} == {
        repository / "snapshots/c0ffee" / first
    }
    assert asked == [("owner/model", first, None), ("owner/model", second, "c0ffee")]


def test_a_folder_of_gguf_files_says_what_to_choose(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").touch()
    with pytest.raises(tensmith.ModelError, match=r"such as model-Q4_K_M\.gguf"):
        llm.load(tmp_path)
    with pytest.raises(tensmith.ModelError, match=r"there is no file 'absent\.gguf'"):
        llm.load("absent.gguf")
