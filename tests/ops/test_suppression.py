import numpy as np

from tensmith.ir.graph.node import constant
from tensmith.ops.suppression import rank_boxes
from tests.compiler.harness import HOST_TARGETS, check, tensor


def numpy_ranks(boxes, scores):
    low, high = boxes[0, :, None, :2], boxes[0, :, None, 2:]
    shared = np.maximum(np.minimum(high, high[:, 0]) - np.maximum(low, low[:, 0]), 0).prod(-1)
    areas = (high - low).prod(-1)
    clashes = shared / (areas + areas.T - shared) > 0.25
    ranks = np.full(scores.shape, -1)
    for row, own in zip(ranks[0], scores[0]):
        kept = []
        for box in np.argsort(-own, kind="stable"):
            if len(kept) < 40 and own[box] > -3 and not clashes[box, kept].any():
                kept.append(box)
        row[: len(kept)] = kept
    return ranks


def test_the_best_boxes_that_clash_with_no_better_one_are_kept():
    random = np.random.default_rng(0)

    def case(count):
        corners = random.integers(30, size=(1, count, 2))
        boxes = np.concatenate([corners, corners + random.integers(3, 12, corners.shape)], -1)
        return [boxes.astype(np.float32), random.integers(-4, 9, (1, 2, count)).astype(np.float32)]

    boxes, scores = tensor("boxes", 1, "n", 4), tensor("scores", 1, 2, "n")
    limits = map(constant, (np.int64(40), np.float32(0.25), np.float32(-3)))
    ranks = rank_boxes(boxes, scores, *limits, centred=False)
    check([boxes, scores], ranks, numpy_ranks, [*map(case, (0, 1, 15, 17, 33, 67, 401))], HOST_TARGETS[-1], 0)
