// atom and red. The lanes take their turns one after another.
#include <cmath>

#include "ptx/rounding.h"

namespace {

template <class T, class F> void update(Warp& warp, const Instruction& in) {
    u8* found[LANES];
    locate(warp, in, 1, in.space, in.value, sizeof(T), Access::Atomic, found);
    EACH_LANE_OF(warp.active, lane) {
        T *place = reinterpret_cast<T*>(found[lane]), old = *place;
        *place = F{}(old, T(warp.at<Lane<T>>(in.regs[2])[lane]), T(warp.at<Lane<T>>(in.regs[3])[lane]));
        warp.at<Lane<T>>(in.regs[0])[lane] = old;
    }
}

template <class T, class F> Handler updating(F) { return update<T, F>; }

enum Operation { ADD, MIN, MAX, AND, OR, XOR, EXCHANGE, COMPARE_AND_SWAP, INCREMENT, DECREMENT };

template <class T> Handler integer_update(int operation) {
    switch (operation) {
        case ADD: return updating<T>([](T old, T a, T) -> T { return old + a; });
        case MIN: return updating<T>([](T old, T a, T) -> T { return a < old ? a : old; });
        case MAX: return updating<T>([](T old, T a, T) -> T { return a > old ? a : old; });
        case AND: return updating<T>([](T old, T a, T) -> T { return old & a; });
        case OR: return updating<T>([](T old, T a, T) -> T { return old | a; });
        case XOR: return updating<T>([](T old, T a, T) -> T { return old ^ a; });
        case EXCHANGE: return updating<T>([](T, T a, T) -> T { return a; });
        case COMPARE_AND_SWAP: return updating<T>([](T old, T a, T b) -> T { return old == a ? b : old; });
        case INCREMENT: return updating<T>([](T old, T a, T) -> T { return old >= a ? 0 : old + 1; });
        default: return updating<T>([](T old, T a, T) -> T { return old == 0 || old > a ? a : old - 1; });
    }
}

float flushed(float a) { return std::fabs(a) < 0x1p-126f ? std::copysign(0.f, a) : a; }
u32 add_f16(u32 a, u32 b) { return to_f16(from_f16(a) + from_f16(b)); }
u32 add_bf16(u32 a, u32 b) { return to_bf16(from_bf16(a) + from_bf16(b)); }

template <u32 (*ADD_HALVES)(u32, u32)> Handler half_addition(bool pair) {
    if (!pair) return updating<u16>([](u16 old, u16 a, u16) -> u16 { return ADD_HALVES(old, a); });
    return updating<u32>([](u32 old, u32 a, u32) -> u32 { return ADD_HALVES(old, a) | ADD_HALVES(old >> 16, a >> 16) << 16; });
}

Handler float_addition(Type type, Space space) {
    if (type.half()) return type.kind == 'h' ? half_addition<add_f16>(type.pair) : half_addition<add_bf16>(type.pair);
    if (type.wide()) return updating<double>([](double old, double a, double) { return old + a; });
    if (space == Space::Shared) return updating<float>([](float old, float a, float) { return old + a; });
    // In global memory, hardware flushes subnormals.
    return updating<float>([](float old, float a, float) { return flushed(flushed(old) + flushed(a)); });
}

void atomic(Decoder& d) {
    d.take_one_of({"relaxed", "acquire", "release", "acq_rel"});
    d.take_one_of({"cta", "gpu", "sys", "cluster"});
    int operation = d.require_one_of({"add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec"});
    Type type = d.take_type();
    d.require(type.floating() ? operation == ADD && type.half() == d.take("noftz") : type.bits >= 32 || (type.bits == 16 && operation == COMPARE_AND_SWAP));
    size_t first = d.opcode == "atom";
    Address address = d.address(first, d.take_space());
    Reg a = d.read(first + 1, type), b = operation == COMPARE_AND_SWAP ? d.read(first + 2, type) : a, old = d.temporary(type.wide());
    Handler run = type.floating()    ? float_addition(type, address.space)
                  : type.bits == 16  ? integer_update<u16>(COMPARE_AND_SWAP)
                  : type.kind == 's' ? type.wide() ? integer_update<s64>(operation) : integer_update<s32>(operation)
                  : type.wide()      ? integer_update<u64>(operation)
                                     : integer_update<u32>(operation);
    Instruction& in = d.emit(run, {old}, {address.base, a, b}, first ? Flow::Yield : Flow::Next);
    in.space = address.space;
    in.value = address.offset;
    if (first) d.write(0, old);
}

}  // namespace

Rules atomic_rules() { return {{"atom red", atomic}}; }
