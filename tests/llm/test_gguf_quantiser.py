"""Each type as llama.cpp's quantiser writes it. `transformers` on its dequantised weights is the truth."""

import gguf
import numpy as np
import pytest

from benchmarks.llm.engines import llama_cpp_logits
from benchmarks.llm.shapes import quantise
from tensmith import llm
from tests.llm.checkpoints import random_ids, random_tensors, relative_error, write_checkpoint
from tests.llm.oracle import Oracle
from tests.llm.test_gguf import CONFIG, write

pytestmark = pytest.mark.llama_cpp

KINDS = "F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K_S Q4_K_S Q5_K_S Q6_K IQ4_NL IQ4_XS Q4_K_M"


@pytest.mark.parametrize("kind", KINDS.split())
def test_it_matches_as_closely_as_llama_cpp_does(tmp_path, kind):
    tensors = {name: each / 4 if each.ndim > 1 else each for name, each in random_tensors(CONFIG).items()}
    source, file, ids = tmp_path / "floats.gguf", tmp_path / "model.gguf", random_ids(500)
    write(source, changes={"tokenizer.ggml.model": "none", "qwen2.vocab_size": 101}, tensors=tensors)
    quantise(source, file, kind, pure=kind != "Q4_K_M")
    stored, names = (
        {x.name: x for x in gguf.GGUFReader(file).tensors},
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 1),
    )
    for name in tensors:
        own = stored[names.get_name(name, (".weight", ".bias"))]
        tensors[name] = np.array(gguf.dequantize(own.data, own.tensor_type))
    expected = Oracle(write_checkpoint(tmp_path / "values", CONFIG, tensors)).logits(ids)
    with llm.load(file) as model:
        ours, theirs = (
            relative_error(x, expected) for x in (model.logits(ids), llama_cpp_logits(file, ids, 2))
        )
    print(f"\n{kind}: {ours:.2e}, and llama.cpp {theirs:.2e}")
    assert ours < 1.05 * theirs  # where both round alike, chance decides
