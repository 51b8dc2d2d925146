// Small uses of NVIDIA's libraries, which between them need most kinds of instruction. Each runs as one block.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

constexpr int THREADS = 128;

extern "C" __global__ void sort(float* keys) {
    float own[] = {keys[2 * threadIdx.x], keys[2 * threadIdx.x + 1]};
    cub::BlockRadixSort<float, THREADS, 2>().Sort(own);
    keys[2 * threadIdx.x] = own[0], keys[2 * threadIdx.x + 1] = own[1];
}

extern "C" __global__ void sums(long long* values, int* total) {
    long long own = values[threadIdx.x];
    cub::BlockScan<long long, THREADS>().InclusiveSum(own, values[threadIdx.x]);
    int sum = cub::BlockReduce<int, THREADS>().Sum(int(own));
    if (threadIdx.x == 0) atomicAdd(total, sum);
}

extern "C" __global__ void functions(const float* x, float (*y)[THREADS]) {
    float v = x[threadIdx.x], a = fabsf(v);
    float results[] = {expf(v), logf(a), sinf(v), tanhf(v), erff(v), powf(a, 1.7f), sqrtf(a), 3 / v, fmodf(v, 0.7f), float(exp(double(v)))};
    for (int i = 0; i < 10; i++) y[i][threadIdx.x] = results[i];
}

extern "C" __global__ void conversions(const float* x, __half* half, __nv_bfloat16* brain, int* nearest) {
    int i = threadIdx.x;
    half[i] = __float2half(x[i]), brain[i] = __float2bfloat16(x[i]), nearest[i] = __float2int_rn(x[i]);
}

extern "C" __global__ void integers(const int* x, const int* y, int (*z)[THREADS]) {
    int a = x[threadIdx.x], b = y[threadIdx.x];
    int results[] = {a / b, a % b, a / 7, __mulhi(a, b), __popc(a), a >> (b & 31), __dp4a(a, b, 5), int(__byte_perm(a, 0, 0x0123))};
    for (int i = 0; i < 8; i++) z[i][threadIdx.x] = results[i];
}
