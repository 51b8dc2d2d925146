"""Seeded random schedules for a few pipelines, each with its answer in NumPy."""

import contextlib
import random

import numpy as np

from tensmith import te


def matmul(size):
    m, k, n = size("m"), size("k"), size("n")
    a, b, r = te.placeholder("a", (m, k)), te.placeholder("b", (k, n)), te.reduce_axis(k)
    product = te.compute((m, n), lambda i, j: te.sum(a[i, r] * b[r, j], r), "product")
    result = te.compute((m, n), lambda i, j: te.maximum(product[i, j], 0) + 1, "result")
    return [a, b], [product, result], lambda a, b: np.maximum(a @ b, 0) + 1


def blur(size):
    x = te.placeholder("x", (size("m"), size("n")))
    m, n = x.shape
    padded = te.compute(
        (m + 2, n + 2),
        lambda i, j: te.where((i > 0) & (i <= m) & (j > 0) & (j <= n), x[i - 1, j - 1], 0),
        "pad",
    )
    across = te.compute((m + 2, n), lambda i, j: padded[i, j] + padded[i, j + 1] + padded[i, j + 2], "across")
    down = te.compute((m, n), lambda i, j: across[i, j] + 2 * across[i + 2, j] + padded[i + 1, j + 1], "down")

    def oracle(x):
        p = np.pad(x, 1)
        a = p[:, :-2] + p[:, 1:-1] + p[:, 2:]
        return a[:-2] + 2 * a[2:] + x

    return [x], [padded, across, down], oracle


def centre(size):
    x = te.placeholder("x", (size("m"), size("k"), size("n")))
    m, k, n = x.shape
    r, s = te.reduce_axis(k, "r"), te.reduce_axis(n, "s")
    twice = te.compute(x.shape, lambda *i: x[i] * 2, "twice")
    total = te.compute((m,), lambda i: te.sum(twice[i, r, s], [r, s]) / 8 + 1, "total")
    peak = te.compute((m, n), lambda i, j: te.max(twice[i, r, j] - total[i], r), "peak")
    result = te.compute((n, m), lambda j, i: te.maximum(peak[i, j], -50) * total[i], "result")

    def oracle(x):
        total = 2 * x.sum((1, 2)) / 8 + 1
        return ((2 * x - total[:, None, None]).max(1, initial=-50) * total[:, None]).T

    return [x], [twice, total, peak, result], oracle


def resample(size):
    x = te.placeholder("x", (size("m"), size("n")))
    m, n = x.shape
    square = te.compute((m, n), lambda i, j: x[i, j] ** 2 + j, "square")
    wide = te.compute((m, 2 * n), lambda i, j: square[m - 1 - i, j // 2], "wide")

    def picked(i, j):
        return wide[i, te.where(x[i, j] > 0, 2 * j, 0)] + wide[te.minimum(i + 1, m - 1), (j + 3) % (2 * n)]

    def oracle(x):
        m, n = x.shape
        wide, j = np.repeat((x**2 + np.arange(n))[::-1], 2, 1), np.arange(n)
        below = wide[np.minimum(np.arange(m) + 1, m - 1)][:, (j + 3) % max(2 * n, 1)]
        return np.take_along_axis(wide, np.where(x > 0, 2 * j, 0), 1) + below

    return [x], [square, wide, te.compute((m, n), picked, "picked")], oracle


PIPELINES = [matmul, blur, centre, resample]


def random_case(seed):
    """A schedule, its inputs, its oracle, and several lists of arrays to try it on."""
    rng = random.Random(seed)
    fixed = {name: rng.choice([1, 2, 5, 8, 12, 17, 33]) for name in "mkn" if rng.random() < 0.6}
    inputs, tensors, oracle = PIPELINES[seed % len(PIPELINES)](lambda name: fixed.get(name, name))
    schedule = te.Schedule(tensors[-1])
    stages = [schedule[tensor] for tensor in tensors]
    with contextlib.suppress(te.ScheduleError):
        if rng.random() < 0.3:
            place = rng.randrange(len(stages))
            stages.insert(place, schedule.cache_write(stages[place]))
        if rng.random() < 0.4:
            stages.insert(0, schedule.cache_read(rng.choice(inputs), stages[0]))
    for place in reversed(range(len(stages))):
        _place(rng, stages[place], stages[place + 1 :])
        _shape_loops(rng, stages[place])
    return schedule, inputs, oracle, _cases(rng, seed, inputs)


def random_gpu_case(seed):
    """Likewise, with blocks and threads. Each other stage is inlined, whole, or a tile of fixed size."""
    rng = random.Random(seed)
    fixed = {name: rng.choice([1, 2, 5, 8, 12, 17, 33]) for name in "mkn"}
    inputs, tensors, oracle = PIPELINES[seed % len(PIPELINES)](fixed.get)
    schedule = te.Schedule(tensors[-1])
    stages = [schedule[tensor] for tensor in tensors]
    stages.insert(0, schedule.cache_read(rng.choice(inputs), stages[0]))
    for place in reversed(range(len(stages))):
        stage, loops = stages[place], [loop for other in stages[place + 1 :] for loop in other.loops]
        if loops and rng.random() < 0.2:
            stage.inline()
            continue
        outermost_first = sorted(loops, key=lambda loop: loop.stage.loops.index(loop) + 3 * rng.random())
        for loop in outermost_first if rng.random() < 0.85 else ():
            with contextlib.suppress(te.ScheduleError):
                stage.compute_at(loop)
                _shape_loops(rng, stage)
                break
        else:
            _bind_loops(rng, stage)
    return schedule, inputs, oracle, _cases(rng, seed, inputs)[:1]


def _bind_loops(rng, stage):
    parts = [
        stage.split(x, rng.choice([2, 3, 4, 8]), rng.choice(["cut", "shift"][: 2 - x.reduces]))
        for x in stage.loops
    ]
    outer = [first for first, _ in parts if not first.reduces]
    blocks = rng.sample(outer, rng.randint(0, len(outer)))
    rest = [loop for loop in stage.loops if loop not in blocks]
    stage.reorder(*blocks, *(order := rng.sample(rest, len(rest))))
    for loop in blocks:
        stage.bind(loop, "block")
    inner = [second for _, second in parts if not second.reduces]
    for loop in rng.sample(inner, rng.randint(not blocks, len(inner))):
        stage.bind(loop, "thread")
    for mark, loop in [(stage.vectorize, order[-1]), (stage.unroll, rng.choice(parts)[1])]:
        if rng.random() < 0.4:
            with contextlib.suppress(te.ScheduleError):
                mark(loop)


def _cases(rng, seed, inputs):
    cases = []
    for choices in ([0, 1, 3], [1, 7, 9], [16, 19, 32]):
        sizes = {name: rng.choice(choices) for name in "mkn"}
        shapes = [[sizes.get(str(size), size) for size in tensor.shape] for tensor in inputs]
        cases.append(
            [np.random.default_rng(seed).standard_normal(shape).astype("float32") for shape in shapes]
        )
    return cases


def _place(rng, stage, later):
    loops = [loop for other in later for loop in other.loops]
    choice = rng.random()
    if later and choice < 0.2:
        stage.inline()
    elif choice < 0.85:
        for loop in rng.sample(loops, len(loops)):
            with contextlib.suppress(te.ScheduleError):
                return stage.compute_at(loop)


def _shape_loops(rng, stage):
    short = []
    for _ in range(rng.randrange(6) if stage.loops else 0):
        loops, step = stage.loops, rng.choice(["split", "split", "reorder", "fuse"])
        place = rng.randrange(len(loops))
        with contextlib.suppress(te.ScheduleError):
            if step == "split":
                factor = rng.choice([1, 2, 3, 4, 7, 8, 16])
                inner = stage.split(loops[place], factor, rng.choice(["cut", "cut", "shift"]))[1]
                short += [inner] * (factor <= 4)
            elif step == "reorder":
                stage.reorder(*rng.sample(loops, len(loops)))
            else:
                stage.fuse(*loops[place : place + 2])
    marks = [(stage.vectorize, loop) for loop in stage.loops[-1:]]
    marks += [(stage.unroll, loop) for loop in short[:2]] + [(stage.parallel, x) for x in stage.loops[:2]]
    for mark, loop in marks:
        if rng.random() < 0.6:
            with contextlib.suppress(te.ScheduleError):
                mark(loop)
