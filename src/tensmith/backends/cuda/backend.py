"""The GPU's passes, patterns and templates, each in the order in which it is tried."""

from collections.abc import Sequence
from functools import partial

from tensmith.backends.cuda.code import CudaCode
from tensmith.backends.cuda.gpus import gpu_of
from tensmith.backends.cuda.kernels.attention import paged
from tensmith.backends.cuda.kernels.attention.flash import attention_kernel
from tensmith.backends.cuda.kernels.attention.pattern import flash_pattern
from tensmith.backends.cuda.kernels.builder import GpuBuilder
from tensmith.backends.cuda.kernels.default import default_kernel, visit
from tensmith.backends.cuda.kernels.delta_rule import apply_to_pages_kernel, delta_rule_kernel
from tensmith.backends.cuda.kernels.gemm.in_order import expert_kernel
from tensmith.backends.cuda.kernels.products import product_kernel, product_pattern
from tensmith.backends.cuda.kernels.routines import routine_kernel
from tensmith.backends.cuda.kernels.row_reduction import row_reduction_kernel
from tensmith.backends.cuda.kernels.scatter import scatter_kernel
from tensmith.backends.cuda.passes.half_products import narrow_products, round_products
from tensmith.backends.cuda.passes.merge_projections import merge_projections
from tensmith.backends.cuda.passes.pad_channels import pad_thin_channels
from tensmith.backends.cuda.passes.parallel_routines import parallel_routines
from tensmith.backends.cuda.passes.round_attention import round_attention
from tensmith.backends.cuda.ptx import Ptx
from tensmith.base.errors import UnsupportedError
from tensmith.compiler.backend import Backend, Image, Pass
from tensmith.compiler.fusion.claims import Pattern
from tensmith.compiler.fusion.patterns import row_reduction_pattern
from tensmith.compiler.kernels.builder import KernelRequest
from tensmith.compiler.kernels.overwrite import overwrite_element
from tensmith.compiler.passes.fold_scales import fold_scales
from tensmith.compiler.passes.low_precision_weights import keep_low_precision_weights
from tensmith.ir.loop.nodes import Function
from tensmith.ops.delta_rule import apply_to_pages, delta_rule_on_pages
from tensmith.ops.experts import expert_linear
from tensmith.ops.paged_attention import attend_to_pages, merge_states, write_pages
from tensmith.ops.scatter import update_rows

_OWN_ROUTINES = {
    attend_to_pages: paged.attend_to_pages_kernel,
    apply_to_pages: apply_to_pages_kernel,
    delta_rule_on_pages: delta_rule_kernel,
    expert_linear: expert_kernel,
    merge_states: paged.merge_states_kernel,
    write_pages: paged.write_pages_kernel,
}


class CudaBackend(Backend):
    few_masked_scores = 1 << 21  # finding the bounds takes seven launches

    def passes(self) -> Sequence[Pass]:
        rounds = self.target.precision != "exact"
        return [
            partial(narrow_products, patterns=self.patterns()),
            keep_low_precision_weights,
            fold_scales,
            merge_projections,
            pad_thin_channels,
            *[partial(round_products, patterns=self.patterns())] * rounds,
            *[partial(round_attention, target=self.target)] * rounds,
            partial(parallel_routines, gpu=gpu_of(self.target)),
        ]

    def patterns(self) -> Sequence[Pattern]:
        return partial(flash_pattern, self.target), product_pattern, row_reduction_pattern

    def kernel(self, request: KernelRequest) -> GpuBuilder:
        kernel, group = GpuBuilder(request), request.group
        if group.root.op is update_rows:
            scatter_kernel(kernel)
        elif group.root.op in _OWN_ROUTINES:
            _OWN_ROUTINES[group.root.op](kernel, group.root)
        elif group.root.is_routine:
            routine_kernel(kernel)
        elif group.in_place:
            visit(kernel, group.root.inputs[1].shape, overwrite_element)
        elif group.scores is not None:
            attention_kernel(kernel)
        elif group.product is not None:
            product_kernel(kernel, group.product)
        elif group.row_reduction:
            row_reduction_kernel(kernel)
        else:
            default_kernel(kernel)
        return kernel

    def image(self, functions: Sequence[Function]) -> Image:
        raise UnsupportedError(f"this needs a CPU, and the target is {self.target.name}")

    def code(self) -> CudaCode:
        return CudaCode(Ptx(self.target))


BACKEND = CudaBackend
