// CUTLASS's pipelined GEMM for the tensor cores. The test defines ELEMENT, SUM, LAYOUT_A and LAYOUT_B.
#include <cutlass/gemm/device/gemm.h>

using namespace cutlass;
using namespace cutlass::layout;

constexpr int DEPTH = 32 / sizeof(ELEMENT);  // of one mma
using Gemm = gemm::device::Gemm<ELEMENT, LAYOUT_A, ELEMENT, LAYOUT_B, SUM, RowMajor, SUM, arch::OpClassTensorOp, arch::Sm80,
                                gemm::GemmShape<64, 64, 2 * DEPTH>, gemm::GemmShape<32, 32, 2 * DEPTH>, gemm::GemmShape<16, 8, DEPTH>>::GemmKernel;
static_assert(Gemm::kThreadCount == 128);

extern "C" __global__ void kernel(ELEMENT* a, ELEMENT* b, SUM* c, int m, int n, int k) {
    extern __shared__ __align__(128) char shared[];
    gemm::GemmCoord tiles(gridDim.x, gridDim.y, 1);
    Gemm::Params problem({m, n, k}, tiles, {a, LAYOUT_A::packed({m, k})}, {b, LAYOUT_B::packed({k, n})}, {c, n}, {c, n});
    Gemm()(problem, *reinterpret_cast<Gemm::SharedStorage*>(shared));
}
