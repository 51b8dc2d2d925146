import io
import weakref

import numpy as np
import pytest

from tensmith.backends import backend_for
from tensmith.base.dtypes import bfloat16, float32, int64
from tensmith.base.host import host_target
from tensmith.compiler.observer import Observer
from tensmith.compiler.vm import writer
from tensmith.compiler.vm.program import Buffer, Program
from tensmith.ir.expr.scalar import bitcast
from tensmith.runtime.abi import ALIGNMENT
from tests.runtime.programs import ADD, artifact_bytes, call, copy, kernel, load, lookup_program

BLOCK = np.arange(3 * 50 * 7, dtype=np.float32).reshape(3, 50, 7)


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (BLOCK.transpose(2, 0, 1), float32),
        (BLOCK[:, ::-2].astype(">f4"), float32),
        (np.broadcast_to(np.float32(3), (2, 300)), float32),
        (BLOCK[:, :0], float32),
        (np.float32(7), float32),
        (BLOCK.astype(bfloat16.numpy).T, bfloat16),
    ],
    ids=["transposed", "big-endian", "broadcast", "empty", "scalar", "bfloat16"],
)
def test_a_weight_of_any_layout_is_stored_in_row_major_order(monkeypatch, data, dtype):
    monkeypatch.setattr(writer, "_PIECE_BYTES", 100)
    weight, y = (
        Buffer("weight", "w", dtype, data.shape, lambda: data),
        Buffer("output", "y", dtype, data.shape),
    )
    with load(Program((), (y,), (copy(weight, y),), ())) as model:
        np.testing.assert_array_equal(model.run({})[0], data.astype(dtype.numpy), strict=True)


def test_weights_are_computed_once_and_held_one_at_a_time():
    made = []

    def data() -> np.ndarray:
        assert not any(reference() is not None for reference in made)
        made.append(weakref.ref(array := np.ones(3, np.float32)))
        return array

    a, b = (Buffer("weight", name, float32, (3,), data) for name in "ab")
    t, y = Buffer("temporary", "t", float32, (3,)), Buffer("output", "y", float32, (3,))
    artifact_bytes(Program((), (y,), (call(ADD, a, b, t), call(ADD, t, a, y)), ()))
    assert len(made) == 2


def test_weights_and_temporaries_are_aligned():
    def addresses(i, context, sizes, *buffers):
        for index, buffer in enumerate(buffers[:-1]):
            buffers[-1][index] = bitcast(buffer.base, int64)

    buffers = [Buffer("weight", "w", float32, (3,), lambda: np.ones(3, np.float32)) for _ in range(2)]
    buffers += [Buffer("temporary", "t", float32, (3,)) for _ in range(2)]
    y = Buffer("output", "y", int64, (4,))
    report = call(kernel("addresses", [int64] * 5, addresses), *buffers, y, tasks=1)
    with load(Program((), (y,), (report,), ())) as model:
        (result,) = model.run({})
    assert len(set(result)) == 4 and not (result % ALIGNMENT).any()


def test_the_observer_sees_each_distinct_kernel_once():
    class Recorder(Observer):
        def progress(self, stage, done, total):
            stages[stage] = done, total

        def wants(self, kind):
            return True

        def show(self, kind, title, text):
            assert title in text
            shown.append((kind, title))

    stages, shown = {}, []
    writer.write_artifact(lookup_program(), backend_for(host_target()), io.BytesIO(), Recorder())
    assert stages == {"Compiling kernels": (2, 2), "Packing weights": (1, 1)}
    assert shown == [(kind, name) for name in ("gather", "add") for kind in ("loops", "llvm", "assembly")]


def test_the_same_program_gives_the_same_bytes():
    assert artifact_bytes(lookup_program()) == artifact_bytes(lookup_program())
