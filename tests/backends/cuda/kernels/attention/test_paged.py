"""Attention over pages: what is written, what is read, and the same bits however tokens are batched."""

import numpy as np
import pytest

from tensmith.ops.paged_attention import attend_to_pages, merge_states, write_pages
from tensmith.runtime.pages import PAGE, SEGMENT, TILE_TOKENS, Tile
from tests.backends.cuda.kernels.compiled import Compiled
from tests.backends.cuda.kernels.gemm.test_tiles import spilled_bytes
from tests.compiler.harness import normal, tensor

TABLE, TOKENS, SCALE = [4, 0, 5, 2, 1], 275, 0.2


def in_pages(new):
    """A cache that holds one sequence's keys and values. Its other slots must not reach any result."""
    _, groups, tokens, width = new.shape
    cache = np.full((len(TABLE) + 1, groups, 2, PAGE * width), np.nan, new.dtype)
    for token in range(tokens):
        page, place = cache[TABLE[token // PAGE]], token % PAGE
        page[:, 0, place::PAGE] = new[0, :, token]
        page[:, 1, place * width : (place + 1) * width] = new[1, :, token]
    return cache


class Paged:
    def __init__(self, heads, groups, width, dtype, window=None, cap=None):
        self.q, self.new = normal(heads, TOKENS, width), normal(2, groups, TOKENS, width).astype(dtype)
        self._window, self._cap, self._cache = window, cap, in_pages(self.new)
        shapes = {"pages": ["p"], "tiles": ["n", len(Tile)], "states": ["s", 0], "spans": ["e"], "ids": ["t"]}
        q, cache = tensor("q", heads, "t", width), tensor("cache", *self._cache.shape, dtype=dtype)
        where = [tensor(name, *each, dtype="int64") for name, each in shapes.items()]
        states = attend_to_pages(q, cache, *where[:3], scale=SCALE, window=window, cap=cap)
        self.compiled = Compiled([q, cache, *where], merge_states(states, *where[3:], width=width))

    def case(self, *runs, splits=False):
        """Each run of positions is in tiles. If it `splits`, each segment of a tile is another."""
        tiles, spans, places = [], [0], []
        for part in (run[top : top + TILE_TOKENS] for run in runs for top in range(0, len(run), TILE_TOKENS)):
            end = part[-1] // SEGMENT + 1
            segments = [(n, n + 1) for n in range(end)] if splits else [(0, end)]
            tiles += [
                (len(places), len(part), part[0], 0, *each, spans[-1] + n) for n, each in enumerate(segments)
            ]
            spans += [spans[-1] + (n + 1) * len(segments) for n in range(len(part))]
            places += part
        where = TABLE, tiles, np.empty((spans[-1], 0)), spans, places
        return [self.q[:, places], self._cache, *(np.array(each, np.int64) for each in where)]

    def expected(self):
        keys, values = self.new.astype(float).repeat(len(self.q) // self.new.shape[1], 1)
        logits = self.q @ keys.swapaxes(1, 2) * SCALE
        logits = np.tanh(logits / self._cap) * self._cap if self._cap else logits
        behind = np.subtract.outer(range(TOKENS), range(TOKENS))
        weights = np.exp(logits) * ((behind >= 0) & (behind < (self._window or TOKENS)))
        return (weights / weights.sum(-1, keepdims=True) @ values).swapaxes(0, 1).reshape(TOKENS, -1)


@pytest.mark.parametrize(
    "form",
    [
        (6, 2, 64, "float16"),
        (2, 2, 10, "float32", 7, 2.0),
        (20, 1, 7, "float16", 150),
        (2, 1, 96, "float32", 128),
        (1, 1, 520, "float16"),
    ],
    ids=str,
)
def test_a_token_has_the_same_bits_prefilled_and_decoded(form):
    paged = Paged(*form)
    prompts, alone = [range(19), range(120, 137), range(250, TOKENS)], [0, 127, 128, 256, TOKENS - 1]
    places = [at for run in prompts for at in run]
    paged.compiled.check(lambda *_: paged.expected()[places], paged.case(*prompts))
    decoded = (paged.case(*([at] for at in alone), splits=splits) for splits in (True, False))
    prefilled, by_segment, whole = paged.compiled.run(paged.case(*prompts), *decoded)
    np.testing.assert_array_equal(by_segment, prefilled[[*map(places.index, alone)]])
    np.testing.assert_array_equal(whole, by_segment)


@pytest.mark.parametrize(("width", "dtype"), [(64, "float16"), (10, "float32"), (7, "float16")])
def test_keys_are_written_transposed_and_values_as_they_are(width, dtype):
    new = normal(2, 3, 70, width).astype(dtype)
    slots, before = (
        np.array([TABLE[at // PAGE] * PAGE + at % PAGE for at in range(70)]),
        in_pages(new[:, :, :0]),
    )
    inputs = [
        tensor("cache", *before.shape, dtype=dtype),
        tensor("new", 2, 3, "t", width, dtype=dtype),
        tensor("slots", "t", dtype="int64"),
    ]
    (after,) = Compiled(inputs, write_pages(*inputs)).run([before, new, slots])
    np.testing.assert_array_equal(after, in_pages(new))


@pytest.mark.parametrize(("width", "dtype"), [(64, "float16"), (128, "float32")])
def test_decoding_reads_each_key_once_in_whole_sectors_and_nothing_spills(width, dtype, tmp_path):
    paged = Paged(8, 2, width, dtype)
    launch, _ = paged.compiled.launches(*paged.case([255], splits=True))
    assert launch.blocks == 2 * 2 and launch.bank_conflicts == 0
    assert 1 <= launch.fetched_bytes / paged.new[:, :, :256].nbytes < 1.05
    wanted, sectors = (
        sum(getattr(site, name) for site in launch.sites) for name in ("read_bytes", "read_sectors")
    )
    assert wanted > 0.95 * 32 * sectors  # the rest is the tile's fields and its page table
    assert {size for ptx in paged.compiled.ptx for size in spilled_bytes(ptx, "sm_90", tmp_path)} == {0}
