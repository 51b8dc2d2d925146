import random

import pytest

from tensmith.llm.detokenizing import Detokenizer
from tests.llm import tiny_tokenizers as tiny

KINDS = [tiny.byte_level, tiny.byte_fallback, tiny.metaspace, tiny.wrapped_byte_level, tiny.without_decoder]


def pieces(tokenizer, ids, prompt=()):
    detokenizer = Detokenizer(tokenizer, prompt)
    return [*map(detokenizer.add, ids), detokenizer.flush()]


def random_ids(tokenizer, rng):
    """Stretches of real text among stray bytes, special tokens and ids past the vocabulary."""
    ids = []
    for _ in range(rng.randrange(6)):
        real = tokenizer.encode(rng.choice([*tiny.CORPUS, "🦊é\n\n €", "  the"])).ids
        start = rng.randrange(len(real))
        ids += real[start : start + rng.randrange(12)]
        ids += rng.choices([tiny.EOS, rng.randrange(tokenizer.get_vocab_size() + 5)], k=rng.randrange(3))
    return ids


@pytest.mark.parametrize("kind", KINDS)
def test_the_pieces_of_any_ids_join_to_their_decoding(kind):
    tokenizer, rng = kind(), random.Random(0)
    for _ in range(400):
        ids = random_ids(tokenizer, rng)
        assert "".join(pieces(tokenizer, ids)) == tokenizer.decode(ids), ids


@pytest.mark.parametrize("kind", KINDS)
def test_each_token_alone_gives_its_decoding(kind):
    tokenizer = kind()
    for id in range(tokenizer.get_vocab_size()):
        assert "".join(pieces(tokenizer, [id])) == tokenizer.decode([id])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("text", ["the", "the ", "the 本"])
def test_the_pieces_continue_the_prompt_with_their_spaces(kind, text):
    tokenizer, rng = kind(), random.Random(1)
    prompt = [*tokenizer.encode(text).ids, tiny.EOS]
    for _ in range(100):
        ids = random_ids(tokenizer, rng)
        assert tokenizer.decode(prompt) + "".join(pieces(tokenizer, ids, prompt)) == tokenizer.decode(
            prompt + ids
        )


def test_a_prompt_that_ends_in_bytes_keeps_the_next_space():
    tokenizer = tiny.byte_fallback()
    sky, fox = tokenizer.token_to_id("▁sky"), tokenizer.encode("🦊").ids
    assert "".join(pieces(tokenizer, [sky], fox)) == "".join(pieces(tokenizer, [sky], fox[2:])) == " sky"
    assert "".join(pieces(tokenizer, [sky], [tiny.BOS])) == "sky"


@pytest.mark.parametrize("kind", [tiny.byte_level, tiny.byte_fallback, tiny.wrapped_byte_level])
def test_no_character_is_split_and_whole_ones_come_at_once(kind):
    tokenizer = kind()
    *given, held = pieces(tokenizer, tokenizer.encode("🦊 the € sky").ids)
    assert "".join(given) == "🦊 the € sky" and not held


@pytest.mark.parametrize("token", ["▁the", "▁", "<0xFF>", "\ufffd"])
def test_a_long_text_decodes_each_token_only_a_few_times(token):
    tokenizer = tiny.byte_fallback()
    detokenizer, counts = Detokenizer(tokenizer), []
    detokenizer._joiner._decode = lambda tokens: (
        counts.append(len(tokens)) or tokenizer.decoder.decode(tokens)
    )
    for _ in range(500):
        detokenizer.add(tokenizer.token_to_id(token))
    detokenizer.flush()
    assert 500 <= sum(counts) <= 3 * 500
