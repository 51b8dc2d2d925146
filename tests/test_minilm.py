"""The published MiniLM, from end to end. `make verify` covers more sizes and more models."""

import pytest

import tensmith
from benchmarks.engines import onnxruntime_session, relative_error
from benchmarks.verify import ragged_feeds


def test_one_compile_matches_onnxruntime_at_every_size(published_minilm):
    oracle = onnxruntime_session(published_minilm, threads=1, sizes={})
    with tensmith.compile("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx") as model:
        assert model.outputs[0].shape == ("batch_size", "sequence_length", 384)
        for batch, length in [(1, 1), (1, 128), (2, 7), (3, 65), (32, 17), (2, 512)]:
            feeds = ragged_feeds(batch, length)
            assert relative_error(model.run(feeds)[0], oracle.run(None, feeds)[0]) < 1e-4, (batch, length)


def test_a_token_or_a_length_past_the_tables_is_refused(published_minilm):
    feeds = ragged_feeds(1, 8)
    feeds["input_ids"][0, 3] = 30522
    with tensmith.compile(published_minilm) as model:
        with pytest.raises(tensmith.InputError, match="30522"):
            model.run(feeds)
        with pytest.raises(tensmith.InputError, match="513"):
            model.run(ragged_feeds(1, 513))
