"""What paged attention's kernels and their caller agree on."""

from enum import IntEnum

PAGE = 64  # tokens
SEGMENT = 2 * PAGE
TILE_TOKENS = 16  # at most


class Tile(IntEnum):
    """Consecutive tokens of one sequence, and the segments of its keys that they are to meet."""

    FIRST_TOKEN = 0  # in the batch
    TOKENS = 1
    POSITION = 2  # of the first token, in its sequence
    TABLE = 3  # where the sequence's pages start in the list of all
    FIRST_SEGMENT = 4
    END_SEGMENT = 5
    FIRST_STATE = 6  # each token gives one
