// PTX text as tokens, declarations and functions. A function's body is read when it is decoded.
#pragma once
#include <string_view>

#include "machine/kernel.h"

using Text = std::string_view;

struct Refusal {
    u32 line;
    std::string message;
};

struct Token {
    Text text;  // empty at the end
    u32 line;
};

struct Type {
    char kind = 0;  // b, u, s, f, p (predicate), h (f16), g (bf16), t (tf32), or 0
    int bits = 0;
    bool pair = false;  // f16x2 or bf16x2

    int bytes() const { return bits / 8 * (pair ? 2 : 1); }
    bool wide() const { return bits == 64; }
    bool integer() const { return kind == 'b' || kind == 'u' || kind == 's'; }
    bool half() const { return kind == 'h' || kind == 'g'; }
    bool floating() const { return kind == 'f' || half(); }
};
Type type_named(Text name);  // without its dot

struct Cursor {
    const Token* token;

    Text peek(int ahead = 0) const { return token[ahead].text; }
    Text next();
    bool accept(Text text) { return peek() == text && (token++, true); }
    void expect(Text text);
    u64 number(Type type = {'u', 64});  // its bits, as that type
    bool at_number() const;
    void skip_line();
    [[noreturn]] void refuse(const std::string& message) const { throw Refusal{token->line, message}; }
};

struct Variable {
    Text name, space;
    Type type;
    u64 size = 0, alignment = 1;
    bool unsized = false;
    std::vector<u8> initial;
    u64 address = 0;  // of a global or constant one, once the driver has given it memory
};
Variable read_variable(Cursor&);

struct Function {
    Text name;
    bool entry = false;
    std::vector<Variable> results, parameters;
    const Token* body = nullptr;
    u32 max_threads = 1024, required_block[3] = {};
};

struct Program {
    std::string text;
    std::vector<Token> tokens;
    int version = 0, architecture = 0;  // 80 for 8.0, and for sm_80
    bool exact_architecture = false;    // as in sm_90a
    std::vector<Variable> variables;
    std::vector<Function> functions;
};

// Both throw a Refusal.
void parse(Program&);
Kernel decode(const Program&, const Function&);

inline std::string quoted(Text text) { return "'" + std::string(text) + "'"; }
