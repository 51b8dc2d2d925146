"""Which products have a template, and which template each gets."""

from tensmith.backends.cuda.kernels.builder import GpuBuilder
from tensmith.backends.cuda.kernels.depthwise import depthwise_kernel, has_small_groups
from tensmith.backends.cuda.kernels.gemm.gemv import gemv_kernel, is_gemv
from tensmith.backends.cuda.kernels.gemm.pipeline import gemm_kernel
from tensmith.backends.cuda.kernels.gemm.problems import problem_of
from tensmith.compiler.fusion.claims import Claims
from tensmith.compiler.fusion.group import Group, is_product
from tensmith.ir.graph.node import Node
from tensmith.ops.linear import linear


def has_template(node: Node) -> bool:
    return is_product(node) or (node.op is linear and all(0 not in x.shape for x in (node, *node.inputs)))


def product_pattern(claims: Claims, node: Node) -> Group | None:
    return claims.with_epilogue(node) if has_template(node) else None


def product_kernel(kernel: GpuBuilder, node: Node) -> None:
    if has_small_groups(node):
        depthwise_kernel(kernel, node)
        return
    problem = problem_of(kernel, node)
    (gemv_kernel if is_gemv(problem) else gemm_kernel)(kernel, problem)
