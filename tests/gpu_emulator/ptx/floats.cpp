// Float arithmetic. Halves are computed in a wider type, in which they round only once, and pairs half by half.
#include <cmath>

#include "ptx/rounding.h"

namespace {

// The operands of one statement, as f32 or f64.
struct Floats {
    Decoder& d;
    Type type;
    bool flush = d.take("ftz");

    Floats(Decoder& d, Type type) : d(d), type(type) { d.require(type.floating()); }
    explicit Floats(Decoder& d) : Floats(d, d.take_type()) {}

    Reg read(size_t index, int half) {
        Reg a = d.read(index, type);
        if (half) a = d.apply([](u32 a) -> u32 { return a >> 16; }, a);
        return widen(d, flush ? flush_subnormals(d, a, type) : a, type);
    }

    // `compute` gives an f64 if `wide`, and otherwise an f32.
    template <class F> void write(F compute, bool wide) {
        bool saturating = d.take("sat"), relu = d.take("relu");
        Reg halves[2];
        for (int half = 0; half <= type.pair; half++) {
            Reg a = compute(half);
            if (saturating) a = saturate(d, a, wide);
            if (relu) a = rectify(d, a, wide);
            if (type.half()) a = narrow(d, a, wide, type, NEAREST);
            halves[half] = flush ? flush_subnormals(d, a, type) : a;
        }
        d.write(0, type.pair ? pack_halves(d, halves[0], halves[1]) : halves[0]);
    }
    template <class F> void write(F compute) { write(compute, type.wide()); }
};

void arithmetic(Decoder& d) {
    Floats x(d);
    Rounding mode = take_rounding(d);
    d.require(!x.type.half() || mode <= NEAREST);
    bool approximate = d.opcode == "div" && mode == UNSTATED && !d.require_one_of({"approx", "full"});
    x.write([&](int half) {
        Reg a = x.read(1, half), b = x.read(2, half);
        // The manual gives div.approx as a times the reciprocal of b, which is zero if b is huge.
        if (approximate) return d.apply([](float a, float b) -> float { return a * (std::fabs(b) > 0x1p126f ? std::copysign(0.f, b) : 1 / b); }, a, b);
        Reg result = with_float(x.type, [&]<class T> {
            return d.opcode == "add"   ? d.apply([](T a, T b) -> T { return a + b; }, a, b)
                   : d.opcode == "sub" ? d.apply([](T a, T b) -> T { return a - b; }, a, b)
                   : d.opcode == "mul" ? d.apply([](T a, T b) -> T { return a * b; }, a, b)
                                       : d.apply([](T a, T b) -> T { return a / b; }, a, b);
        });
        return round_last(d, mode), result;
    });
}

// Rounds to odd, so that rounding again to a half is as good as rounding once.
double fma_to_odd(double a, double b, double c) {
    double product = a * b, sum = product + c, part = sum - product, error = (product - (sum - part)) + (c - part);
    u64 bits = bits_as<u64>(sum);
    return std::isfinite(sum) && error != 0 && !(bits & 1) ? bits_as<double>(bits + ((error > 0) == (sum > 0) ? 1 : -1)) : sum;
}

void multiply_add(Decoder& d) {
    Floats x(d);
    Rounding mode = take_rounding(d);
    d.require(x.type.half() ? mode == NEAREST : mode != UNSTATED);
    x.write([&](int half) {
        Reg a = x.read(1, half), b = x.read(2, half), c = x.read(3, half);
        if (x.type.half()) return d.apply([](float a, float b, float c) -> double { return fma_to_odd(a, b, c); }, a, b, c);
        Reg result = with_float(x.type, [&]<class T> { return d.apply([](T a, T b, T c) -> T { return std::fma(a, b, c); }, a, b, c); });
        return round_last(d, mode), result;
    }, x.type.wide() || x.type.half());
}

void change_sign(Decoder& d) {
    Floats x(d);
    x.write([&](int half) {
        Reg a = x.read(1, half);
        return with_float(x.type, [&]<class T> {
            if (d.opcode == "copysign") return d.apply([](T a, T b) -> T { return std::copysign(b, a); }, a, x.read(2, half));
            return d.opcode == "neg" ? d.apply([](T a) -> T { return -a; }, a) : d.apply([](T a) -> T { return std::fabs(a); }, a);
        });
    });
}

// A NaN loses, unless the instruction says .NaN, and -0 is less than +0.
void extreme(Decoder& d) {
    Floats x(d);
    bool keep_nan = d.take("NaN");
    d.require(d.operands.size() == 3);
    x.write([&](int half) {
        Reg a = x.read(1, half), b = x.read(2, half);
        return with_float(x.type, [&]<class T> {
            using Bits = std::conditional_t<sizeof(T) == 4, u32, u64>;
            Reg result = d.opcode == "min"
                ? d.apply([](T a, T b) -> T { return a == b ? bits_as<T>(bits_as<Bits>(a) | bits_as<Bits>(b)) : (a < b) | (b != b) ? a : b; }, a, b)
                : d.apply([](T a, T b) -> T { return a == b ? bits_as<T>(bits_as<Bits>(a) & bits_as<Bits>(b)) : (a > b) | (b != b) ? a : b; }, a, b);
            if (!keep_nan) return result;
            return d.apply([](T a, T b, T result) -> T { return (a != a) | (b != b) ? bits_as<T>(Bits(-1) >> 1) : result; }, a, b, result);
        });
    });
}

void root_or_reciprocal(Decoder& d) {
    Floats x(d);
    Rounding mode = take_rounding(d);
    bool approximate = d.take("approx");
    d.require(!x.type.half() && approximate == (mode == UNSTATED));
    x.write([&](int) {
        Reg a = x.read(1, 0), result = with_float(x.type, [&]<class T> {
            return d.opcode == "rcp"    ? d.apply([](T a) -> T { return 1 / a; }, a)
                   : d.opcode == "sqrt" ? d.apply([](T a) -> T { return std::sqrt(a); }, a)
                                        : d.apply([](T a) -> T { return 1 / std::sqrt(a); }, a);
        });
        round_last(d, mode);
        // These forms give only the upper word.
        return x.type.wide() && approximate && x.flush ? d.apply([](u64 a) -> u64 { return a >> 32 << 32; }, result) : result;
    });
}

// Within 2 ulp, as hardware's is. It is written out so that it vectorises.
inline float power_of_two(float x) {
    float clamped = x > 129 ? 129 : x > -152 ? x : -152, whole = std::rint(clamped), t = (clamped - whole) * 0.693147181f;
    float series = 1 + (t + t * t * (1 / 2.f + t * (1 / 6.f + t * (1 / 24.f + t * (1 / 120.f + t * (1 / 720.f + t * (1 / 5040.f)))))));
    s32 first = s32(whole) >> 1, second = s32(whole) - first;
    return x != x ? x : (x < -151 ? 0 : series) * bits_as<float>((first + 127) << 23) * bits_as<float>((second + 127) << 23);
}

// Hardware's relative error is up to 2^-11. Dropping bits keeps a test from relying on more.
inline float rough_tanh(float x) { return x != x ? x : bits_as<float>((bits_as<u32>(std::tanh(x)) + 0x800) & ~0xfffu); }

void transcendental(Decoder& d) {
    Floats x(d);
    d.require(d.take("approx") && !x.type.wide());
    x.write([&](int half) {
        Reg a = x.read(1, half);
        return d.opcode == "ex2"   ? d.apply([](float a) -> float { return power_of_two(a); }, a)
               : d.opcode == "lg2" ? d.apply([](float a) -> float { return std::log2(a); }, a)
               : d.opcode == "sin" ? d.apply([](float a) -> float { return std::sin(a); }, a)
               : d.opcode == "cos" ? d.apply([](float a) -> float { return std::cos(a); }, a)
                                   : d.apply([](float a) -> float { return rough_tanh(a); }, a);
    });
}

void compare(Decoder& d) {
    // A test is the set of outcomes that pass it.
    enum : u32 { LT = 1, EQ = 2, GT = 4, UN = 8 };
    static const u32 PASSING[] = {EQ,      LT | GT,      LT,      LT | EQ,      GT,      GT | EQ,      LT | EQ | GT,
                                  EQ | UN, LT | GT | UN, LT | UN, LT | EQ | UN, GT | UN, GT | EQ | UN, UN};
    Reg passing = d.constant(PASSING[d.require_one_of({"eq", "ne", "lt", "le", "gt", "ge", "num", "equ", "neu", "ltu", "leu", "gtu", "geu", "nan"})]);
    Type destination = d.opcode == "set" ? d.take_type() : PRED;
    Floats x(d);
    auto test = [&](int half) {
        Reg a = x.read(1, half), b = x.read(2, half);
        return with_float(x.type, [&]<class T> {
            return d.apply([](T a, T b, u32 passing) -> u32 { return (passing & (a < b ? LT : a == b ? EQ : a > b ? GT : UN)) != 0; }, a, b, passing);
        });
    };
    if (!x.type.pair) return finish_comparison(d, test(0), destination);
    Reg low = test(0), high = test(1);
    if (d.opcode == "set") {
        Reg truth = d.constant(destination.kind == 'h' ? 0x3c00 : destination.kind == 'g' ? 0x3f80 : 0xffff);
        return d.write(0, d.apply([](u32 low, u32 high, u32 truth) -> u32 { return (low | high << 16) * truth; }, low, high, truth));
    }
    std::vector<Operand> targets = d.items(0);
    d.require(targets.size() == 2);
    d.write(targets[0], low);
    d.write(targets[1], high);
}

void classify(Decoder& d) {
    enum : u32 { NORMAL = 1, SUBNORMAL = 2, INFINITE = 4, NOT_A_NUMBER = 8 };  // zero counts as normal
    static const u32 PASSING[] = {NORMAL | SUBNORMAL, INFINITE, NORMAL | SUBNORMAL | INFINITE, NOT_A_NUMBER, NORMAL, SUBNORMAL};
    Reg passing = d.constant(PASSING[d.require_one_of({"finite", "infinite", "number", "notanumber", "normal", "subnormal"})]);
    Floats x(d);
    d.write(0, with_float(x.type, [&]<class T> {
        return d.apply([](T a, u32 passing) -> u32 {
            return (passing & (a != a ? NOT_A_NUMBER : std::isinf(a) ? INFINITE : std::isnormal(a) || a == 0 ? NORMAL : SUBNORMAL)) != 0;
        }, x.read(1, 0), passing);
    }));
}

}  // namespace

Rules float_rules() {
    return {
        {"add sub mul div", arithmetic}, {"fma mad", multiply_add},              {"neg abs copysign", change_sign},
        {"min max", extreme},            {"rcp sqrt rsqrt", root_or_reciprocal}, {"ex2 lg2 sin cos tanh", transcendental},
        {"setp set", compare},           {"testp", classify},
    };
}
