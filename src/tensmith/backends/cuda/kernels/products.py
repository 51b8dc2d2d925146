"""Which products have a template, and which template each gets."""

from tensmith.backends.cuda.kernels.builder import GpuBuilder
from tensmith.backends.cuda.kernels.depthwise import depthwise_kernel, has_small_groups
from tensmith.backends.cuda.kernels.gemm.gemv import FEW_ROWS, Gemv, can_stream
from tensmith.backends.cuda.kernels.gemm.in_order import in_order_kernel, is_in_order
from tensmith.backends.cuda.kernels.gemm.pipeline import emit_gemm
from tensmith.backends.cuda.kernels.gemm.problems import Problem, problem_of
from tensmith.backends.cuda.kernels.gemm.tiles import Plan, choose_plan, resident_blocks
from tensmith.base.dtypes import uint8
from tensmith.compiler.fusion.claims import Claims
from tensmith.compiler.fusion.group import Group, is_product
from tensmith.ir.expr.scalar import expr
from tensmith.ir.expr.size import at_most, maximum, minimum
from tensmith.ir.graph.node import Node
from tensmith.ops.linear import linear
from tensmith.ops.products import conv


def has_template(node: Node) -> bool:
    return is_product(node) or (node.op is linear and all(0 not in x.shape for x in (node, *node.inputs)))


def product_pattern(claims: Claims, node: Node) -> Group | None:
    return claims.with_epilogue(node) if has_template(node) else None


def product_kernel(kernel: GpuBuilder, node: Node) -> None:
    if has_small_groups(node):
        depthwise_kernel(kernel, node)
        return
    problem = problem_of(kernel, node)
    if is_in_order(node) and problem.half is None:
        in_order_kernel(kernel, problem)
    elif can_stream(problem) and at_most(problem.rows, FEW_ROWS):
        gemv = Gemv(kernel, problem)
        kernel.launch(gemv.blocks, gemv.threads)
        gemv.emit(kernel.shared_memory(uint8, gemv.shared_bytes))
    elif can_stream(problem) and _may_be_few(kernel, problem):
        _by_count_of_rows(kernel, choose_plan(kernel, problem))
    else:
        plan = choose_plan(kernel, problem)
        kernel.launch(plan.blocks, plan.tile.threads, resident_blocks(kernel, plan))
        emit_gemm(kernel, plan, kernel.shared_memory(uint8, plan.shared_bytes))


def _may_be_few(kernel: GpuBuilder, problem: Problem) -> bool:
    is_layer = problem.node.op is not conv and kernel.is_weight(problem.node.inputs[1])
    return is_layer and not at_most(FEW_ROWS + 1, problem.rows)


def _by_count_of_rows(kernel: GpuBuilder, plan: Plan) -> None:
    """A decoder has many rows for its prompt, and then one at a time, so one kernel holds both templates."""
    gemv, rows = Gemv(kernel, plan.problem, plan.tile.threads), plan.problem.rows
    is_many = minimum(maximum(rows - FEW_ROWS, 0), 1)
    blocks = is_many * plan.blocks + (1 - is_many) * gemv.blocks
    kernel.launch(blocks, gemv.threads, resident_blocks(kernel, plan))
    memory = kernel.shared_memory(uint8, max(plan.shared_bytes, gemv.shared_bytes))
    with kernel.b.if_(expr(rows) > FEW_ROWS):
        emit_gemm(kernel, plan, memory)
    with kernel.b.else_():
        gemv.emit(memory)
