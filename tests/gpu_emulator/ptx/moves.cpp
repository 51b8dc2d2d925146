// Moves, selections, and addresses that change their space.
#include "ptx/decoder.h"

namespace {

void unpack(Decoder& d, Type type) {
    std::vector<Operand> parts = d.items(0);
    Reg whole = d.read(1, type);
    for (size_t i = 0; i < parts.size(); i++) {
        Reg by = d.constant(type.bits / parts.size() * i);
        d.write(parts[i], with_bits(type, [&]<class T> { return d.apply([](T a, u32 by) -> u32 { return a >> by; }, whole, by); }));
    }
}

void pack(Decoder& d, Type type) {
    std::vector<Operand> parts = d.items(1);
    Type part{'b', type.bits / int(parts.size())};
    Reg whole = d.constant(0, type.wide());
    if (parts.size() == 2 && !type.wide() && part.bits == 16)
        return d.write(0, d.apply([](u16 low, u32 high) -> u32 { return low | high << 16; }, d.read(parts[0], part), d.read(parts[1], part)));
    for (size_t i = parts.size(); i--;)
        whole = with_bits(type, [&]<class T> {
            return d.apply([](T high, u32 low, u32 bits) -> T { return high << bits | (low & ~0u >> (32 - bits)); },
                           whole, d.read(parts[i], part), d.constant(part.bits));
        });
    d.write(0, whole);
}

void move(Decoder& d) {
    Type type = d.take_type();
    size_t targets = d.items(0).size(), sources = d.items(1).size();
    d.require(targets && sources);
    if (targets > 1) return unpack(d, type);
    if (sources > 1) return pack(d, type);
    d.write(d.items(0)[0], d.read(d.items(1)[0], type));
}

void select(Decoder& d) {
    Type type = d.take_type();
    Reg a = d.read(1, type), b = d.read(2, type), condition = d.read(3, PRED);
    d.write(0, with_bits(type, [&]<class T> { return d.apply([](T a, T b, u32 first) -> T { return first ? a : b; }, a, b, condition); }));
}

u64 window(Decoder& d) {
    Space space = d.take_space();
    d.require(space != Space::Generic);
    return space == Space::Shared ? SHARED_WINDOW : space == Space::Local ? LOCAL_WINDOW : space == Space::Param ? PARAM_WINDOW : 0;
}

void convert_address(Decoder& d) {
    u64 start = window(d);
    d.require(d.take("u64"));
    d.write(0, d.apply([](u64 a, u64 b) -> u64 { return a + b; }, d.read(1, B64), d.constant(d.take("to") ? -start : start, true)));
}

void test_space(Decoder& d) {
    d.write(0, d.apply([](u64 a, u64 window) -> u32 { return a >> 56 == window >> 56; }, d.read(1, B64), d.constant(window(d), true)));
}

}  // namespace

Rules move_rules() { return {{"mov", move}, {"selp", select}, {"cvta", convert_address}, {"isspacep", test_space}}; }
