// Tensor cores: mma and ldmatrix.
//
// Lane 4g + t holds, with E elements in each register and i < E:
//   A (16 x K)  register j:  row g + 8 (j % 2),  column 4E (j / 2) + E t + i
//   B (K x 8)   register j:  row 4E j + E t + i,  column g
//   C (16 x 8)  register j:  row g + 8 (j / 2),  column 2t + j % 2
// Sums are rounded to nearest here. Hardware truncates them, and adds in an order of its own.
#include <algorithm>

#include "machine/counts.h"
#include "ptx/rounding.h"

namespace {

struct F16 {
    using Sum = float;
    static constexpr int PER_REGISTER = 2;
    static float element(u32 bits, int i) { return from_f16(bits >> 16 * i); }
};

struct BF16 {
    using Sum = float;
    static constexpr int PER_REGISTER = 2;
    static float element(u32 bits, int i) { return from_bf16(bits >> 16 * i); }
};

struct TF32 {
    using Sum = float;
    static constexpr int PER_REGISTER = 1;
    static float element(u32 bits, int) { return bits_as<float>(bits & 0xffffe000); }
};

template <class T> struct Byte {
    using Sum = s32;
    static constexpr int PER_REGISTER = 4;
    static s32 element(u32 bits, int i) { return T(bits >> 8 * i); }
};

#ifdef __AVX512F__
constexpr int WIDTH = 16;
#define BY_FOURS(f) f(0), f(4), f(8), f(12)
#else
constexpr int WIDTH = 8;
#define BY_FOURS(f) f(0), f(4)
#endif

// Each four lanes are a row of A, and of the sums. One step of k multiplies lane t of each four by a row of B.
template <class Sum> struct Product {
    typedef Sum Vector __attribute__((vector_size(WIDTH * 4)));
    typedef Sum Four __attribute__((vector_size(16)));
    static constexpr int PARTS = LANES / WIDTH;
    Vector sums[4][PARTS];

    template <int T> void step(const Sum (*a)[LANES], const Sum* b) {
#define SPREAD(first) first + T, first + T, first + T, first + T
#define REPEAT(first) 0, 1, 2, 3
        for (int column = 0; column < 2; column++) {
#ifdef __AVX512F__
#define ROW_OF_B(first) 4 * column + T, 4 * column + T + 8, 4 * column + T + 16, 4 * column + T + 24
            typedef s32 Indices __attribute__((vector_size(64)));
            Vector right = __builtin_shuffle(reinterpret_cast<const Vector*>(b)[0], reinterpret_cast<const Vector*>(b)[1], Indices{BY_FOURS(ROW_OF_B)});
#else
            const Sum* first = b + 4 * column + T;
            Four four = {first[0], first[8], first[16], first[24]};
            Vector right = __builtin_shufflevector(four, four, BY_FOURS(REPEAT));
#endif
#pragma GCC unroll 8
            for (int i = 0; i < 2 * PARTS; i++) {
                Vector left = reinterpret_cast<const Vector*>(a[i / PARTS])[i % PARTS];
                sums[i / PARTS * 2 + column][i % PARTS] += __builtin_shufflevector(left, left, BY_FOURS(SPREAD)) * right;
            }
        }
    }
};

// regs: four of D, 2 DEPTH of A, DEPTH of B, four of C. Products are exact, so fusing them changes nothing.
template <class A, class B, int DEPTH>
__attribute__((flatten, optimize("fp-contract=fast"))) void multiply_matrices(Warp& warp, const Instruction& in) {
    using Sum = typename A::Sum;
    Product<Sum> product;
    for (int j = 0; j < 4; j++) memcpy(product.sums[j], warp.at<Sum>(in.regs[4 + 3 * DEPTH + j]), LANES * 4);
    for (int j = 0; j < DEPTH; j++) {
        const u32 *top = warp.at<u32>(in.regs[4 + 2 * j]), *bottom = warp.at<u32>(in.regs[5 + 2 * j]), *right = warp.at<u32>(in.regs[4 + 2 * DEPTH + j]);
#pragma GCC unroll 4
        for (int i = 0; i < A::PER_REGISTER; i++) {
            alignas(64) Sum a[2][LANES], b[LANES];
            EACH_LANE(lane) a[0][lane] = A::element(top[lane], i), a[1][lane] = A::element(bottom[lane], i), b[lane] = B::element(right[lane], i);
            product.template step<0>(a, b), product.template step<1>(a, b), product.template step<2>(a, b), product.template step<3>(a, b);
        }
    }
    for (int j = 0; j < 4; j++) memcpy(warp.at<Sum>(in.regs[j]), product.sums[j], LANES * 4);
    if (warp.block->counts) count_mma(*warp.block->counts, in);
}

template <class A, class B = A> Handler product_of(Decoder& d, int k) {
    d.require(k == 4 * A::PER_REGISTER || k == 8 * A::PER_REGISTER);
    return k == 4 * A::PER_REGISTER ? multiply_matrices<A, B, 1> : multiply_matrices<A, B, 2>;
}

void multiply(Decoder& d) {
    d.require(d.take("sync") && d.take("aligned") && d.take("row") && d.take("col"));
    int k = 4 << d.require_one_of({"m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32"});
    Type result = d.take_type(), a = d.take_type(), b = d.take_type(), sum = d.take_type();
    d.require(result.kind == sum.kind && result.bits == 32 && sum.bits == 32 && a.bits == b.bits);
    d.require(a.integer() ? a.bits == 8 && sum.kind == 's' : a.kind == b.kind && a.kind != 'f' && sum.kind == 'f');
    Handler run = a.kind == 'h'   ? product_of<F16>(d, k)
                  : a.kind == 'g' ? product_of<BF16>(d, k)
                  : a.kind == 't' ? product_of<TF32>(d, k)
                  : a.kind == 's' ? b.kind == 's' ? product_of<Byte<s8>>(d, k) : product_of<Byte<s8>, Byte<u8>>(d, k)
                  : b.kind == 's' ? product_of<Byte<u8>, Byte<s8>>(d, k)
                                  : product_of<Byte<u8>>(d, k);
    size_t depth = k * a.bits / 128, counts[] = {4, 2 * depth, depth, 4};
    std::vector<Reg> outputs, inputs;
    for (size_t i = 0; i < 4; i++) {
        d.require(d.items(i).size() == counts[i]);
        for (const Operand& item : d.items(i)) i ? inputs.push_back(d.read(item, i == 3 ? sum : B32)) : outputs.push_back(d.temporary(false));
    }
    std::vector<Reg> addends(inputs.end() - 4, inputs.end());
    bool saturating = a.integer() && d.take("satfinite");
    if (saturating) std::fill(inputs.end() - 4, inputs.end(), d.constant(0));
    d.emit(run, outputs, inputs, Flow::WholeWarp);
    for (size_t i = 0; saturating && i < 4; i++)
        outputs[i] = d.apply([](s32 a, s32 b) -> s32 { return std::clamp<s64>(s64(a) + b, INT32_MIN, INT32_MAX); }, outputs[i], addends[i]);
    for (size_t i = 0; i < 4; i++) d.write(d.operand(0).items[i], outputs[i]);
}

// Lanes 8m to 8m + 7 give the addresses of the rows of matrix m. Lane 4g + t gets elements 2t and 2t + 1 of row g.
template <bool TRANSPOSED> void load_matrices(Warp& warp, const Instruction& in) {
    alignas(64) u8* rows[LANES];
    warp.active = ALL_LANES >> (LANES - 8 * in.outputs);
    locate(warp, in, in.outputs, in.space, in.value, 16, Access::Read, rows);
    warp.active = ALL_LANES;
    for (int m = 0; m < in.outputs; m++) {
        u16* output = warp.at<u16>(in.regs[m]);
        alignas(64) u16 matrix[64];
        for (int row = 0; row < 8; row++) memcpy((TRANSPOSED ? matrix : output) + 8 * row, rows[8 * m + row], 16);
        if (!TRANSPOSED) continue;
        for (int row = 0; row < 8; row++)
#pragma GCC unroll 8
            for (int column = 0; column < 8; column++) output[8 * row + column] = matrix[8 * column + row];
    }
}

void load_matrix(Decoder& d) {
    d.require(d.take("sync") && d.take("aligned") && d.take("m8n8") && d.take("b16"));
    std::vector<Operand> targets = d.items(0);
    d.require(targets.size() == 1u << d.require_one_of({"x1", "x2", "x4"}));
    Address address = d.address(1, d.take_space());
    d.require(address.space == Space::Shared || address.space == Space::Generic);
    std::vector<Reg> outputs;
    for (size_t i = 0; i < targets.size(); i++) outputs.push_back(d.temporary(false));
    Instruction& in = d.emit(d.take("trans") ? load_matrices<true> : load_matrices<false>, outputs, {address.base}, Flow::WholeWarp);
    in.space = address.space;
    in.value = address.offset;
    for (size_t i = 0; i < targets.size(); i++) d.write(targets[i], outputs[i]);
}

}  // namespace

Rules matrix_rules() { return {{"mma", multiply}, {"ldmatrix", load_matrix}}; }
