// What the decoder knows of the kernel so far.
#pragma once
#include <map>
#include <unordered_map>

#include "ptx/decoder.h"
#include "ptx/layout.h"

struct Symbol {
    enum { Register, Variable, DynamicShared, Label, Targets } kind;
    u64 value;  // the first register, the address, or the label's number
    u32 count = 0;  // of registers, as in %r<8>
    Space space = Space::Generic;
    const Token* targets = nullptr;
};
using Scope = std::unordered_map<Text, Symbol>;

struct Decoder::State {
    const Program& program;
    Kernel kernel;
    std::vector<RegisterInfo> registers;
    std::vector<u32> labels;  // the instruction at each
    std::vector<Scope> scopes;
    Scope module;
    std::map<const Token*, Symbol> placed;
    size_t first_visible = 0;  // a callee does not see its caller's scopes
    std::map<std::pair<u64, int>, Reg> presets;
    u64 dynamic_alignment = 16;
    std::vector<u32> dynamic_addresses;  // presets

    // The statement at hand.
    const Token* statement = nullptr;
    std::vector<Text> modifiers;
    Reg guard = NO_REG;
    bool guard_negated = false;
    size_t first_emitted = 0;

    Reg new_register(bool wide, bool temporary);
    Symbol place(const Variable&);
    Symbol find(const Token&);
    bool in_callee() const { return first_visible > 0; }
};
