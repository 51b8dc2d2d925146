"""Ranks sentences by meaning with the published MiniLM: `python examples/demo.py ["your question"]`."""

import sys
import time

import numpy as np
from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from onnx import ModelProto, numpy_helper, parser
from tokenizers import Tokenizer

import tensmith

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUESTION = "How can I make my neural network run faster?"
SENTENCES = [
    "The cat is asleep on the warm windowsill.",
    "A compiler can speed up deep-learning inference.",
    "Knead the dough and let it rise for an hour.",
    "Profiling shows where a program spends its time.",
    "She ran faster than anyone else in the marathon.",
]


def compile_timed(source: str | ModelProto) -> tensmith.Model:
    start = time.perf_counter()
    model = tensmith.compile(source)
    print(
        f"Compile time: {time.perf_counter() - start:.2f} s (after the first time, it comes from the cache)"
    )
    return model


def rank(question: str, model_file: str, tokenizer_file: str) -> None:
    tokenizer = Tokenizer.from_file(tokenizer_file)
    tokenizer.enable_padding()  # to the longest sentence: one compile serves every length
    encoded = tokenizer.encode_batch([question, *SENTENCES])
    mask = np.array([each.attention_mask for each in encoded])
    feeds = {
        "input_ids": [each.ids for each in encoded],
        "attention_mask": mask,
        "token_type_ids": [each.type_ids for each in encoded],
    }
    print(f"Compiling {REPOSITORY}")
    with compile_timed(model_file) as model:
        [tokens] = model.run(feeds)
        latency = model.benchmark(feeds).median_ms
    print(f"Latency: {latency:.2f} ms for {mask.shape[0]} sentences of {mask.shape[1]} tokens")

    # A sentence's meaning is the direction of the sum of its tokens' vectors.
    meanings = (tokens * mask[..., None]).sum(axis=1)
    meanings /= np.linalg.norm(meanings, axis=1, keepdims=True)
    print(f"\n{question}")
    for similarity, sentence in sorted(zip(meanings[1:] @ meanings[0], SENTENCES), reverse=True):
        print(f"  {similarity:5.2f}  {sentence}")


def run_built_in_network() -> None:
    network = parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 20]>
        classifier (float[batch, 256] features) => (float[batch, 10] probabilities) {
            hidden = MatMul(features, first)
            active = Relu(hidden)
            scores = MatMul(active, second)
            probabilities = Softmax(scores)
        }
    """)
    random = np.random.default_rng(0)
    for name, shape in {"first": (256, 512), "second": (512, 10)}.items():
        weight = random.standard_normal(shape, np.float32) / 16
        network.graph.initializer.append(numpy_helper.from_array(weight, name))
    feeds = {"features": random.standard_normal((8, 256))}
    with compile_timed(network) as model:
        [probabilities] = model.run(feeds)
        print(f"Latency: {model.benchmark(feeds).median_ms:.3f} ms for a batch of 8")
    print("Most likely classes:", *probabilities.argmax(axis=1))


def download(name: str) -> str:
    if not try_to_load_from_cache(REPOSITORY, name):
        get_hf_file_metadata(hf_hub_url(REPOSITORY, name))  # offline, this fails at once; a download retries
    return hf_hub_download(REPOSITORY, name)


def main() -> None:
    try:
        tokenizer_file = download("tokenizer.json")
        model_file = download("onnx/model.onnx")
    except Exception as error:  # each HTTP library under the hub's client has errors of its own
        print(f"MiniLM cannot be downloaded ({type(error).__name__}), so you seem to be offline.")
        print("Running a small built-in network instead.")
        run_built_in_network()
    else:
        rank(" ".join(sys.argv[1:]) or QUESTION, model_file, tokenizer_file)


if __name__ == "__main__":
    main()
