from tensmith.base.dtypes import float32, int32, int64, pointer
from tensmith.ir.expr.scalar import expr
from tensmith.ir.loop.builder import Builder
from tensmith.ir.loop.printer import function_text

EXPECTED = """\
def sample(data: pointer, count: int64) -> int32:
    n = count
    local = allocate(int32, 2)
    for i in range(n):
        for i_1 in range(i, i + 4):
            t: float32x4 = load(data + (4*i_1), mask=3, invariant=True)
            shared = t + 1.0
            store[float32x4](data, shared * shared, mask=shared < 0.0)
        prefetch(data, level=2)
    while True:
        old: int32 = atomic_compare_exchange(local, 1, expected=0, ordering='acquire')
        if old < 1:
            break
        else:
            pause()
    if 0 < n:
        pass
    result: int32 = call(data, n)
    return result"""


def test_a_function_prints_as_python_with_unique_names():
    b = Builder("sample", int32)
    data = b.array(b.parameter("data", pointer), float32, invariant=True)
    n = b.index(b.parameter("count", int64))
    lock = b.allocate(int32, 2)
    with b.loop(n) as i:
        with b.loop(i + 4, begin=i) as j:
            value = data.load(j, 4, mask=3) + 1
            data.store(0, value * value, mask=value < 0)
        b.prefetch(data.base, 2)
    with b.forever():
        with b.if_(lock.atomic("compare_exchange", 0, 1, "acquire", expected=0) < 1):
            b.break_()
        with b.else_():
            b.pause()
    with b.if_(expr(n) > 0):
        pass
    b.return_(b.call(data.base, [n], int32))
    assert function_text(b.finish()) == EXPECTED
