// Integer arithmetic and logic. The library is built with -fwrapv.
#include <algorithm>

#include "ptx/decoder.h"

namespace {

template <class T> constexpr u32 BITS = sizeof(T) * 8;
template <class T> using Double = std::conditional_t<std::is_signed_v<T>,
    std::conditional_t<sizeof(T) == 2, s32, std::conditional_t<sizeof(T) == 4, s64, __int128>>,
    std::conditional_t<sizeof(T) == 2, u32, std::conditional_t<sizeof(T) == 4, u64, unsigned __int128>>>;

Type take_integer(Decoder& d) {
    Type type = d.take_type();
    return d.require(type.integer() && type.bits >= 16), type;
}

Reg add(Decoder& d, Type type, Reg a, Reg b) {
    return with_bits(type, [&]<class T> { return d.apply([](T a, T b) -> T { return a + b; }, a, b); });
}

// add, min and max, where they are on two 16-bit integers in each lane.
bool on_pairs(Decoder& d) {
    int kind = d.opcode == "sub" ? -1 : d.take_one_of({"u16x2", "s16x2"});
    if (kind < 0) return false;
    enum { ADD, MIN, MAX };
    Reg operation = d.constant(d.opcode == "add" ? ADD : d.opcode == "min" ? MIN : MAX);
    d.write(0, d.apply([](u32 a, u32 b, u32 operation, u32 sign) -> u32 {
        auto half = [=](u32 x, u32 y) { return (operation == ADD ? x + y : ((x ^ sign) < (y ^ sign)) == (operation == MIN) ? x : y) & 0xffff; };
        return half(a & 0xffff, b & 0xffff) | half(a >> 16, b >> 16) << 16;
    }, d.read(1, B32), d.read(2, B32), operation, d.constant(kind << 15)));
    return true;
}

void add_or_subtract(Decoder& d) {
    if (on_pairs(d)) return;
    Type type = take_integer(d);
    Reg a = d.read(1, type), b = d.read(2, type);
    if (type.kind == 's' && type.bits == 32 && d.take("sat"))
        return d.write(0, d.apply([](s32 a, s32 b, s32 sign) -> s32 { return std::clamp<s64>(a + s64(b) * sign, INT32_MIN, INT32_MAX); },
                                  a, b, d.constant(d.opcode == "add" ? 1 : -1)));
    if (d.opcode == "add") return d.write(0, add(d, type, a, b));
    d.write(0, with_bits(type, [&]<class T> { return d.apply([](T a, T b) -> T { return a - b; }, a, b); }));
}

void multiply(Decoder& d) {
    enum { LOW, HIGH, WIDE };
    int part = d.require_one_of({"lo", "hi", "wide"});
    Type type = take_integer(d), result{type.kind, type.bits * (part == WIDE ? 2 : 1)};
    d.require(result.bits <= 64);
    Reg a = d.read(1, type), b = d.read(2, type), c = d.opcode == "mad" ? d.read(3, result) : d.constant(0, result.wide());
    if (part == LOW)
        return d.write(0, with_bits(type, [&]<class T> { return d.apply([](T a, T b, T c) -> T { return a * b + c; }, a, b, c); }));
    d.write(0, with_integer(d, type, [&]<class T> {
        if constexpr (sizeof(T) < 8)
            if (part == WIDE) return d.apply([](T a, T b, Double<T> c) -> Double<T> { return Double<T>(a) * b + c; }, a, b, c);
        return d.apply([](T a, T b, T c) -> T { return T(Double<T>(a) * b >> BITS<T>) + c; }, a, b, c);
    }));
}

// What a division by zero gives is unspecified. Hardware gives all ones.
void divide(Decoder& d) {
    Type type = take_integer(d);
    Reg a = d.read(1, type), b = d.read(2, type);
    Reg quotient = with_integer(d, type, [&]<class T> {
        return d.apply([](T a, T b) -> T {
            if constexpr (std::is_same_v<T, s32>) return b == 0 ? -1 : b == -1 ? -a : T(double(a) / b);  // exact, and vectorises
            else return b == 0 ? T(-1) : std::is_signed_v<T> && b == T(-1) ? T(-a) : T(a / b);
        }, a, b);
    });
    if (d.opcode == "div") return d.write(0, quotient);
    d.write(0, with_integer(d, type, [&]<class T> {
        return d.apply([](T a, T b, T q) -> T { return b == 0 ? T(-1) : T(a - q * b); }, a, b, quotient);
    }));
}

void extreme(Decoder& d) {
    if (on_pairs(d)) return;
    Type type = take_integer(d);
    Reg a = d.read(1, type), b = d.read(2, type);
    Reg result = with_integer(d, type, [&]<class T> {
        return d.opcode == "min" ? d.apply([](T a, T b) -> T { return a < b ? a : b; }, a, b)
                                 : d.apply([](T a, T b) -> T { return a > b ? a : b; }, a, b);
    });
    if (type.kind == 's' && type.bits == 32 && d.take("relu")) result = d.apply([](s32 a) -> s32 { return a < 0 ? 0 : a; }, result);
    d.write(0, result);
}

void change_sign(Decoder& d) {
    Type type = take_integer(d);
    Reg a = d.read(1, type);
    if (d.opcode == "neg") return d.write(0, with_bits(type, [&]<class T> { return d.apply([](T a) -> T { return -a; }, a); }));
    d.write(0, with_integer(d, type, [&]<class T> { return d.apply([](T a) -> T { return a < 0 ? -a : a; }, a); }));
}

Reg logic(Decoder& d, Text name, Type type, Reg a, Reg b) {
    return with_bits(type, [&]<class T> {
        return name == "and"  ? d.apply([](T a, T b) -> T { return a & b; }, a, b)
               : name == "or" ? d.apply([](T a, T b) -> T { return a | b; }, a, b)
                              : d.apply([](T a, T b) -> T { return a ^ b; }, a, b);
    });
}

void bitwise(Decoder& d) {
    Type type = d.take_type();
    Reg a = d.read(1, type), b = d.opcode == "not" ? d.constant(type.kind == 'p' ? 1 : -1, type.wide()) : d.read(2, type);
    d.write(0, logic(d, d.opcode, type, a, b));
}

// Amounts beyond the width are clamped to it.
void shift(Decoder& d) {
    Type type = take_integer(d);
    Reg a = d.read(1, type), b = d.read(2, B32);
    if (d.opcode == "shl")
        return d.write(0, with_bits(type, [&]<class T> {
            return d.apply([](T a, u32 by) -> T { return T(by) < BITS<T> ? a << (T(by) & (BITS<T> - 1)) : 0; }, a, b);
        }));
    d.write(0, with_integer(d, type, [&]<class T> {
        return d.apply([](T a, u32 by) -> T {
            T shifted = a >> std::min(by, BITS<T> - 1);
            return std::is_signed_v<T> || by < BITS<T> ? shifted : 0;
        }, a, b);
    }));
}

void funnel_shift(Decoder& d) {
    bool right = d.require_one_of({"l", "r"}), clamp = d.require_one_of({"wrap", "clamp"});
    d.require(d.take("b32"));
    Reg low = d.read(1, B32), high = d.read(2, B32), by = d.read(3, B32);
    by = clamp ? d.apply([](u32 by) -> u32 { return std::min(by, 32u); }, by) : logic(d, "and", B32, by, d.constant(31));
    d.write(0, right ? d.apply([](u32 low, u32 high, u32 by) -> u32 { return (u64(high) << 32 | low) >> by; }, low, high, by)
                     : d.apply([](u32 low, u32 high, u32 by) -> u32 { return (u64(high) << 32 | low) << by >> 32; }, low, high, by));
}

constexpr u64 low_bits(u32 count) { return count < 64 ? (1ull << count) - 1 : ~0ull; }

void extract_field(Decoder& d) {
    Type type = take_integer(d);
    Reg a = d.read(1, type), start = d.read(2, B32), length = d.read(3, B32);
    d.write(0, with_integer(d, type, [&]<class T> {
        return d.apply([](T a, u8 start, u8 length) -> T {
            if (!length) return 0;
            u32 at = std::min<u32>(start, BITS<T>), kept = std::min<u32>(length, BITS<T> - at);
            u64 field = kept ? u64(a) >> at & low_bits(kept) : 0;
            bool negative = std::is_signed_v<T> && u64(a) >> std::min<u32>(start + length - 1, BITS<T> - 1) & 1;
            return negative ? field | ~low_bits(kept) : field;
        }, a, start, length);
    }));
}

void insert_field(Decoder& d) {
    Type type = take_integer(d);
    Reg field = d.read(1, type), into = d.read(2, type), start = d.read(3, B32), length = d.read(4, B32);
    d.write(0, with_bits(type, [&]<class T> {
        return d.apply([](T field, T into, u8 start, u8 length) -> T {
            if (start >= BITS<T>) return into;
            T mask = low_bits(length) << start;
            return (into & ~mask) | (field << start & mask);
        }, field, into, start, length);
    }));
}

void count_bits(Decoder& d) {
    Type type = take_integer(d);
    d.require(type.bits >= 32);
    Reg a = d.read(1, type);
    d.write(0, with_bits(type, [&]<class T> {
        if (d.opcode == "popc") return d.apply([](T a) -> u32 { return __builtin_popcountll(a); }, a);
        if (d.opcode == "brev")
            return d.apply([](T a) -> T {
                T reversed = 0;
                for (u32 i = 0; i < BITS<T>; i++) reversed = reversed << 1 | (a >> i & 1);
                return reversed;
            }, a);
        if (d.opcode == "bfind" && type.kind == 's') a = d.apply([](T a) -> T { return a >> (BITS<T> - 1) ? ~a : a; }, a);
        Reg zeros = d.apply([](T a) -> u32 { return a ? __builtin_clzll(a) - (64 - BITS<T>) : BITS<T>; }, a);
        if (d.opcode == "clz") return zeros;
        return d.apply([](u32 zeros, u32 amount) -> u32 { return zeros == BITS<T> ? -1 : amount ? zeros : BITS<T> - 1 - zeros; },
                       zeros, d.constant(d.take("shiftamt")));
    }));
}

void permute_bytes(Decoder& d) {
    d.require(d.take("b32"));
    d.write(0, d.apply([](u32 a, u32 b, u32 selectors) -> u32 {
        u32 result = 0;
#pragma GCC unroll 4
        for (u32 i = 0; i < 4; i++) {
            u32 selector = selectors >> 4 * i, byte = (selector & 4 ? b : a) >> (selector & 3) * 8 & 0xff;
            result |= (selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
        }
        return result;
    }, d.read(1, B32), d.read(2, B32), d.read(3, B32)));
}

void look_up_logic(Decoder& d) {
    d.require(d.take("b32"));
    d.write(0, d.apply([](u32 a, u32 b, u32 c, u32 table) -> u32 {
        u32 result = 0;
#pragma GCC unroll 8
        for (u32 i = 0; i < 8; i++) result |= -(table >> i & 1) & (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
        return result;
    }, d.read(1, B32), d.read(2, B32), d.read(3, B32), d.read(4, B32)));
}

template <class A, class B> Reg dot_bytes(Decoder& d) {
    return d.apply([](u32 a, u32 b, u32 c) -> u32 {
        return c + A(a) * B(b) + A(a >> 8) * B(b >> 8) + A(a >> 16) * B(b >> 16) + A(a >> 24) * B(b >> 24);
    }, d.read(1, B32), d.read(2, B32), d.read(3, B32));
}

void dot(Decoder& d) {
    Type a = d.take_type(), b = d.take_type();
    d.write(0, a.kind == 's' ? b.kind == 's' ? dot_bytes<s8, s8>(d) : dot_bytes<s8, u8>(d)
                             : b.kind == 's' ? dot_bytes<u8, s8>(d) : dot_bytes<u8, u8>(d));
}

void mask_field(Decoder& d) {
    d.require(d.take("clamp") && d.take("b32"));
    d.write(0, d.apply([](u32 start, u32 length) -> u32 { return start < 32 ? low_bits(std::min(length, 32u)) << start : 0; },
                       d.read(1, B32), d.read(2, B32)));
}

void absolute_difference(Decoder& d) {
    Type type = take_integer(d);
    d.write(0, with_integer(d, type, [&]<class T> {
        return d.apply([](T a, T b, T c) -> T { return c + (a < b ? b - a : a - b); }, d.read(1, type), d.read(2, type), d.read(3, type));
    }));
}

void compare(Decoder& d) {
    enum { EQ, NE, LT, LE, GT, GE };
    int test = d.require_one_of({"eq", "ne", "lt", "le", "gt", "ge", "lo", "ls", "hi", "hs"});
    Type destination = d.opcode == "set" ? d.take_type() : PRED, type = take_integer(d);
    if (test > GE) test -= 4, type.kind = 'u';
    Reg a = d.read(1, type), b = d.read(2, type);
    if (test >= GT) std::swap(a, b), test -= 2;
    finish_comparison(d, with_integer(d, type, [&]<class T> {
        return test == EQ   ? d.apply([](T a, T b) -> u32 { return a == b; }, a, b)
               : test == NE ? d.apply([](T a, T b) -> u32 { return a != b; }, a, b)
               : test == LT ? d.apply([](T a, T b) -> u32 { return a < b; }, a, b)
                            : d.apply([](T a, T b) -> u32 { return a <= b; }, a, b);
    }), destination);
}

}  // namespace

void finish_comparison(Decoder& d, Reg result, Type destination) {
    static const Text JOINS[] = {"and", "or", "xor"};
    int join = d.take_one_of({"and", "or", "xor"});
    std::vector<Operand> targets = d.items(0);
    std::vector<Reg> values{result};
    if (targets.size() == 2) values.push_back(logic(d, "xor", B32, result, d.constant(1)));
    d.require(targets.size() == values.size() && !destination.pair);
    u32 truth = destination.kind == 'f' ? 0x3f800000 : destination.kind == 'h' ? 0x3c00 : destination.kind == 'g' ? 0x3f80 : ~0u;
    for (Reg& value : values) {
        if (join >= 0) value = logic(d, JOINS[join], B32, value, d.read(3, PRED));
        if (destination.kind != 'p') value = d.apply([](u32 a, u32 truth) -> u32 { return a ? truth : 0; }, value, d.constant(truth));
    }
    for (size_t i = 0; i < values.size(); i++) d.write(targets[i], values[i]);
}

Rules integer_rules() {
    return {
        {"add sub", add_or_subtract}, {"mul mad", multiply},       {"div rem", divide},
        {"min max", extreme},         {"neg abs", change_sign},    {"and or xor not", bitwise},
        {"shl shr", shift},           {"shf", funnel_shift},       {"bfe", extract_field},
        {"bfi", insert_field},        {"prmt", permute_bytes},     {"popc clz brev bfind", count_bits},
        {"lop3", look_up_logic},      {"dp4a", dot},               {"sad", absolute_difference},
        {"setp set", compare},        {"bmsk", mask_field},
    };
}
