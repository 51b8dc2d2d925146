"""The template for a mixture of experts: that of `linear`, on each run of rows that chose one expert.

A task is one run by one panel of its expert's weight. There may be fewer runs than the tasks allow for.
"""

from tensmith.backends.cpu.kernels.builder import CpuBuilder
from tensmith.backends.cpu.kernels.even_split import split_evenly
from tensmith.backends.cpu.kernels.quantised.linear import LinearTemplate
from tensmith.backends.cpu.kernels.quantised.packed_weights import Panel
from tensmith.ir.expr.index import unflatten
from tensmith.ir.expr.scalar import equal, expr, not_equal
from tensmith.ir.expr.size import Size, ceil_div, minimum
from tensmith.ir.graph.node import require
from tensmith.ir.loop.builder import Array


def experts_kernel(kernel: CpuBuilder) -> None:
    _Experts(kernel, kernel.group.root).emit()


class _Experts(LinearTemplate):
    """While it multiplies, `rows` and `tiles` describe one MC block of a run, which starts at `_top`."""

    def emit(self) -> None:
        b, kernel, node, width = self.b, self.kernel, self.node, self.tile.width
        require(self.columns % width == 0, f"an expert must have a multiple of {width} outputs on this CPU")
        coding = node.attributes["coding"]
        chosen = kernel.array(node.inputs[2 + len(coding.spans) if coding else 2])
        total, panels, most = node.shape[0], self.columns // width, self.mc_blocks.longest * self.tile.rows
        shape = minimum(total, node.attributes["experts"]), panels
        reached, first, end = (b.cell(expr(start), "run") for start in (0, 0, 0))
        with kernel.task_loop(shape[0] * panels) as task:
            run, number = unflatten(task, shape)
            with b.loop(run + 1, "passed", begin=b.index(reached.value, "reached")):  # tasks come in order
                first.value = end.value
                with b.loop(total, "row", begin=b.index(first.value, "first")) as row:
                    with b.if_(not_equal(chosen[row], chosen[first.value])):
                        b.break_()
                    end.value = expr(row + 1)
            reached.value = expr(run + 1)
            start, count = b.index(first.value, "start"), b.index(end.value - first.value, "count")
            with b.loop(ceil_div(count, b.index(most, "most", low=1)), "block") as block:
                self._top = b.index(start + block * most, "top")
                self.rows = b.index(minimum(count - block * most, most), "rows", low=1)
                self.tiles = self.microkernel.tiles = split_evenly(self.rows, self.tile.rows)
                panel = Panel(kernel, node, b.index(chosen[start], "expert") * panels + number)
                with b.if_(equal(block, 0)):
                    panel.prefetch_start()
                self._multiply(panel, 0, self.tiles.count)
                with b.loop(self.rows, "row") as row:
                    sums = self.held.load(row * width, width)
                    kernel.output.store((self._top + row) * self.columns + number * width, sums)

    def _row(self, row: Size) -> Array:
        return self.microkernel.row((self.b.index(self._top + row, "row", self.node.shape[0]),))
