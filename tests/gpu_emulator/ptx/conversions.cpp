// cvt, and the steps that it shares with float arithmetic.
#include <algorithm>
#include <cfenv>
#include <cmath>
#include <limits>

#include "ptx/rounding.h"

namespace {

template <int MODE> void run_rounded(Warp& warp, const Instruction& in) {
    fesetround(MODE);
    reinterpret_cast<Handler>(in.value)(warp, in);
    fesetround(FE_TONEAREST);
}

double round_to_integer(double value, u32 mode) {
    return mode == TO_ZERO ? std::trunc(value) : mode == DOWN ? std::floor(value) : mode == UP ? std::ceil(value) : std::rint(value);
}

// The slow and general way. The result is exact in the small format.
float round_to_half(double value, u32 is_bf16, u32 mode) {
    if (!std::isfinite(value) || value == 0) return value;
    int step = std::max(std::ilogb(value), is_bf16 ? -126 : -14) - (is_bf16 ? 7 : 10);
    double rounded = std::ldexp(round_to_integer(std::ldexp(value, -step), mode), step), largest = is_bf16 ? 0x1.fep127 : 65504;
    if (std::fabs(rounded) <= largest) return rounded;
    bool outward = mode == NEAREST || mode == (value > 0 ? UP : DOWN);
    return std::copysign(outward ? INFINITY : largest, value);
}

// To 32 or 64 bits, whichever the type takes.
Reg extend(Decoder& d, Reg a, Type type) {
    if (type.bits >= 32) return a;
    if (type.kind != 's') return d.apply([](u32 a, u32 mask) -> u32 { return a & mask; }, a, d.constant((1 << type.bits) - 1));
    return type.bits == 8 ? d.apply([](s8 a) -> s32 { return a; }, a) : d.apply([](s16 a) -> s32 { return a; }, a);
}

Reg widen_integer(Decoder& d, Reg a, Type type) {
    if (type.wide()) return a;
    return type.kind == 's' ? d.apply([](s32 a) -> s64 { return a; }, a) : d.apply([](u32 a) -> u64 { return a; }, a);
}

u64 highest(Type type) { return ~0ull >> (64 - type.bits + (type.kind == 's')); }
s64 lowest(Type type) { return type.kind == 's' ? ~highest(type) : 0; }

Reg integer_from_integer(Decoder& d, Type to, Type from) {
    Reg a = extend(d, d.read(1, from), from);
    bool saturating = d.take("sat");
    if (to.wide() || saturating) a = widen_integer(d, a, from);
    if (saturating)
        a = d.apply([](u64 a, u32 is_signed, s64 low, u64 high) -> u64 { return is_signed && s64(a) < 0 ? std::max(s64(a), low) : std::min(a, high); },
                    a, d.constant(from.kind == 's'), d.constant(lowest(to), true), d.constant(highest(to), true));
    if (!to.wide() && (from.wide() || saturating)) a = d.apply([](u64 a) -> u32 { return a; }, a);
    return to.bits < from.bits || to.kind != from.kind ? extend(d, a, to) : a;
}

Reg to_double(Decoder& d, Reg a) { return d.apply([](float a) -> double { return a; }, a); }

Reg read_float(Decoder& d, size_t index, Type from, bool flush) {
    Reg a = d.read(index, from);
    return widen(d, flush && from.kind == 'f' && !from.wide() ? flush_subnormals(d, a, from) : a, from);
}

Reg round_as_integer(Decoder& d, Reg a, Type type, int mode) {
    return with_float(type, [&]<class T> {
        return mode == NEAREST   ? d.apply([](T a) -> T { return std::rint(a); }, a)
               : mode == TO_ZERO ? d.apply([](T a) -> T { return std::trunc(a); }, a)
               : mode == DOWN    ? d.apply([](T a) -> T { return std::floor(a); }, a)
                                 : d.apply([](T a) -> T { return std::ceil(a); }, a);
    });
}

Reg integer_from_float(Decoder& d, Type to, Type from) {
    d.take("sat");  // it always saturates
    Reg a = round_as_integer(d, read_float(d, 1, from, d.take("ftz")), from, d.require_one_of({"rni", "rzi", "rmi", "rpi"}));
    if (!from.wide() && to.kind == 's' && to.bits == 32)
        return d.apply([](float a) -> s32 { return a >= 0x1p31f ? INT32_MAX : s32(a != a ? 0 : std::max(a, -0x1p31f)); }, a);
    u64 for_nan = from.wide() || to.wide() ? 1ull << (to.bits - 1) : 0;
    a = d.apply([](double a, s64 low, u64 high, u64 for_nan) -> u64 {
        return a != a ? for_nan : a <= double(low) ? low : a >= double(high) ? high : a < 0 ? u64(s64(a)) : u64(a);
    }, from.wide() ? a : to_double(d, a), d.constant(lowest(to), true), d.constant(highest(to), true), d.constant(for_nan, true));
    return to.wide() ? a : extend(d, d.apply([](u64 a) -> u32 { return a; }, a), to);
}

Reg float_from_integer(Decoder& d, Type to, Type from) {
    Rounding mode = take_rounding(d);
    d.take("ftz");
    d.require(mode != UNSTATED && !to.pair);
    Reg a = extend(d, d.read(1, from), from);
    from.bits = std::max(from.bits, 32);
    // On the way to a half, keep what a double would round off as one sticky bit.
    if (to.half() && from.wide())
        a = d.apply([](u64 a, u32 is_signed) -> u64 {
            bool large = (is_signed && s64(a) < 0 ? -a : a) >> 53;
            return large && a & 0x7ff ? (a & ~0x7ffull) | 0x800 : a;
        }, a, d.constant(from.kind == 's'));
    bool wide = to.wide() || to.half();
    a = with_integer(d, from, [&]<class T> {
        return wide ? d.apply([](T a) -> double { return a; }, a) : d.apply([](T a) -> float { return a; }, a);
    });
    round_last(d, mode);
    if (d.take("sat")) a = saturate(d, a, wide);
    return to.half() ? narrow(d, a, true, to, mode) : a;
}

Reg to_tf32(Decoder& d, Type from) {
    d.require(from.kind == 'f' && !from.wide());
    int mode = d.require_one_of({"rna", "rn", "rz"});
    return d.apply([](u32 a, u32 mode) -> u32 {
        u32 half_step = mode == 0 ? 0x1000 : mode == 1 ? 0xfff + (a >> 13 & 1) : 0;
        return ((a & 0x7fffffff) > 0x7f800000 ? 0x7fffffff : a + half_step) & 0xffffe000;
    }, d.read(1, from), d.constant(mode));
}

Reg float_from_float(Decoder& d, Type to, Type from) {
    Rounding mode = take_rounding(d);
    int integral = d.take_one_of({"rni", "rzi", "rmi", "rpi"});
    bool flush = d.take("ftz"), saturating = d.take("sat"), relu = d.take("relu"), finite = to.half() && d.take("satfinite");
    d.require(!from.pair && (to.bits >= from.bits || mode != UNSTATED));
    auto convert = [&](size_t index) {
        Reg a = read_float(d, index, from, flush);
        if (integral >= 0) a = round_as_integer(d, a, from, integral);
        if (saturating) a = saturate(d, a, from.wide());
        if (relu) a = rectify(d, a, from.wide());
        if (to.half()) {
            a = narrow(d, a, from.wide(), to, mode);
            if (!finite) return a;
            return d.apply([](u32 a, u32 infinity) -> u32 { return a - ((a & 0x7fff) == infinity); }, a, d.constant(to.kind == 'h' ? 0x7c00 : 0x7f80));
        }
        if (to.wide()) return from.wide() ? a : to_double(d, a);
        if (from.wide()) a = d.apply([](double a) -> float { return a; }, a), round_last(d, mode);
        return flush ? flush_subnormals(d, a, to) : a;
    };
    if (!to.pair) return convert(1);
    Reg high = convert(1), low = convert(2);
    return pack_halves(d, low, high);
}

void convert(Decoder& d) {
    Type to = d.take_type(), from = d.take_type();
    d.require(from.integer() || from.floating());
    if (to.kind == 't') return d.write(0, to_tf32(d, from));
    if (to.floating()) return d.write(0, from.integer() ? float_from_integer(d, to, from) : float_from_float(d, to, from));
    d.write(0, from.integer() ? integer_from_integer(d, to, from) : integer_from_float(d, to, from), to.kind == 's');
}

}  // namespace

void round_last(Decoder& d, Rounding mode) {
    if (mode <= NEAREST) return;
    d.last().value = reinterpret_cast<s64>(d.last().run);
    d.last().run = mode == TO_ZERO ? run_rounded<FE_TOWARDZERO> : mode == DOWN ? run_rounded<FE_DOWNWARD> : run_rounded<FE_UPWARD>;
}

Reg widen(Decoder& d, Reg a, Type type) {
    if (!type.half()) return a;
    return type.kind == 'h' ? d.apply([](u32 a) -> float { return from_f16(a); }, a) : d.apply([](u32 a) -> float { return from_bf16(a); }, a);
}

Reg narrow(Decoder& d, Reg a, bool wide, Type half, Rounding mode) {
    if (wide || mode > NEAREST)
        a = d.apply([](double a, u32 is_bf16, u32 mode) -> float { return round_to_half(a, is_bf16, mode); },
                    wide ? a : to_double(d, a), d.constant(half.kind == 'g'), d.constant(std::max(mode, NEAREST)));
    return half.kind == 'h' ? d.apply([](float a) -> u32 { return to_f16(a); }, a) : d.apply([](float a) -> u32 { return to_bf16(a); }, a);
}

Reg flush_subnormals(Decoder& d, Reg a, Type type) {
    u64 sign = 1ull << (type.bits - 1), exponent = type.kind == 'h' ? 0x7c00 : type.kind == 'g' ? 0x7f80 : type.wide() ? 0x7ffull << 52 : 0x7f800000;
    return with_bits(type, [&]<class T> {
        return d.apply([](T a, T exponent, T sign) -> T { return a & exponent ? a : a & sign; }, a, d.constant(exponent, type.wide()), d.constant(sign, type.wide()));
    });
}

Reg saturate(Decoder& d, Reg a, bool wide) {
    return with_float(wide ? F64 : F32, [&]<class T> { return d.apply([](T a) -> T { return a > 1 ? 1 : a > 0 ? a : 0; }, a); });
}

Reg rectify(Decoder& d, Reg a, bool wide) {
    return with_float(wide ? F64 : F32, [&]<class T> { return d.apply([](T a) -> T { return a <= 0 ? 0 : a; }, a); });
}

Reg pack_halves(Decoder& d, Reg low, Reg high) { return d.apply([](u16 low, u32 high) -> u32 { return low | high << 16; }, low, high); }

Rules conversion_rules() { return {{"cvt", convert}}; }
