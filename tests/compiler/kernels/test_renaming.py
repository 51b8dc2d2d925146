import numpy as np

import tensmith
from tensmith import lang
from tensmith.ir.expr.size import leaves
from tensmith.ops.movement import transpose
from tensmith.ops.normalization import softmax
from tensmith.ops.products import matmul
from tests.compiler.harness import program_of, tensor


def distinct_kernels(shapes, compute, sizes):
    inputs = [lang.var(f"x{index}", shape) for index, shape in enumerate(shapes)]
    rng = np.random.default_rng(0)
    feeds = {
        x.name: rng.random([sizes.get(n, n) for n in shape], "float32") for x, shape in zip(inputs, shapes)
    }
    with tensmith.compile(lang.function(inputs, tuple(map(compute, inputs)))) as model:
        for found, x in zip(model.run(feeds), feeds.values(), strict=True):
            np.testing.assert_allclose(found, compute(x), rtol=1e-5)
        return len({call.kernel for call in model._executable.manifest.calls})


def test_groups_that_differ_in_their_symbols_names_share_a_kernel():
    shapes = [("a", "b"), ("b", "a"), ("z", "c"), ("a", "a")]
    assert distinct_kernels(shapes, lambda x: x.T + 1, {"a": 3, "b": 19, "c": 2100, "z": 7}) == 2


def test_a_shared_kernel_gets_the_tasks_and_scratch_of_its_own_sizes():
    weight = np.linspace(0, 1, 5 * 24, dtype="float32").reshape(5, 24)
    shapes = [("few", 5), ("many", 5)]
    assert distinct_kernels(shapes, lambda x: x @ weight, {"few": 1, "many": 999}) == 1
    assert distinct_kernels([(2, "a"), (2, "b")], lambda x: x @ x.T, {"a": 1, "b": 999}) == 1


def test_a_shared_kernel_sizes_the_memory_that_its_tasks_share_by_its_own_sizes():
    first, second = ([tensor(f"q{n}", 2, 1, 8), tensor(f"k{n}", 2, n, 8)] for n in "ab")
    outputs = [matmul(softmax(matmul(q, transpose(k, order=(0, 2, 1))), 2), k) for q, k in (first, second)]
    calls = program_of([*first, *second], *outputs).calls
    assert calls[0].kernel is calls[1].kernel
    shared = [buffer for call in calls for buffer in call.buffers if buffer.name == "%shared"]
    assert [[str(atom) for atom in leaves(buffer.shape[0])] for buffer in shared] == [["a"], ["b"]]
