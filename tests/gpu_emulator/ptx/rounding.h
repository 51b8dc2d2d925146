// Floats of 16 bits, and rounding. The fast conversions have no branches, so that they vectorise.
#pragma once
#include "ptx/decoder.h"

inline float from_bf16(u32 bits) { return bits_as<float>(bits << 16); }

inline float from_f16(u32 bits) {
    u32 magnitude = bits & 0x7fff, normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224u << 23 : 112u << 23);
    u32 subnormal = bits_as<u32>(float(s32(magnitude)) * 0x1p-24f);
    return bits_as<float>((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

inline u32 to_bf16(float value) {
    u32 bits = bits_as<u32>(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline u32 to_f16(float value) {
    u32 bits = bits_as<u32>(value), magnitude = bits & 0x7fffffff;
    u32 normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    u32 subnormal = bits_as<u32>(bits_as<float>(magnitude) + 0.5f) - bits_as<u32>(0.5f);  // 0.5 has an ulp of 2^-24
    u32 rounded = magnitude >= 143u << 23 ? 0x7c00 : magnitude < 113u << 23 ? subnormal : normal;
    return magnitude > 0x7f800000 ? 0x7fff : rounded | (bits >> 16 & 0x8000);
}

enum Rounding { UNSTATED = -1, NEAREST, TO_ZERO, DOWN, UP };

inline Rounding take_rounding(Decoder& d) { return Rounding(d.take_one_of({"rn", "rz", "rm", "rp"})); }
// Makes the instruction that was just emitted round that way.
void round_last(Decoder&, Rounding);

// These take and give one number in each lane, of any float type. A half is widened to f32.
Reg widen(Decoder&, Reg, Type);
Reg narrow(Decoder&, Reg, bool wide, Type half, Rounding);
Reg flush_subnormals(Decoder&, Reg, Type);
Reg saturate(Decoder&, Reg, bool wide);  // to [0, 1]
Reg rectify(Decoder&, Reg, bool wide);
Reg pack_halves(Decoder&, Reg low, Reg high);
