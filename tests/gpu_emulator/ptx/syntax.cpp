#include "ptx/syntax.h"

#include <algorithm>
#include <cstdlib>

namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool in_word(char c) { return is_digit(c) || ((c | 32) >= 'a' && (c | 32) <= 'z') || c == '_' || c == '$' || c == '%' || c == '.'; }

std::vector<Token> tokenize(const std::string& text) {
    std::vector<Token> tokens;
    tokens.reserve(text.size() / 4);
    u32 line = 1;
    for (const char* at = text.c_str(); *at;) {
        const char* start = at++;
        if (*start == '\n') line++;
        if (u8(*start) <= ' ') continue;
        if (start[0] == '/' && *at == '/') {
            at += strcspn(at, "\n");
            continue;
        }
        if (*start == '"' || (start[0] == '/' && *at == '*')) {
            const char* closing = *start == '"' ? "\"" : "*/";
            if (!(at = strstr(at, closing))) throw Refusal{line, "a string or a comment never ends"};
            at += strlen(closing);
            line += std::count(start, at, '\n');
            if (*start != '"') continue;
        } else if (in_word(*start)) {
            while (in_word(*at) || (at[0] == ':' && at[1] == ':' && at++)) at++;
        }
        tokens.push_back({Text(start, at - start), line});
    }
    tokens.insert(tokens.end(), 3, {Text(), line});  // so that it is safe to look ahead
    return tokens;
}

void read_initialiser(Cursor& cursor, Variable& variable) {
    if (cursor.accept("{")) {
        do read_initialiser(cursor, variable);
        while (cursor.accept(","));
        return cursor.expect("}");
    }
    u64 bits = cursor.number(variable.type);
    for (int i = 0; i < variable.type.bytes(); i++) variable.initial.push_back(u8(bits >> 8 * i));
}

std::vector<Variable> read_parameters(Cursor& cursor) {
    std::vector<Variable> parameters;
    if (!cursor.accept("(") || cursor.accept(")")) return parameters;
    do {
        if (cursor.peek() != ".param") cursor.refuse("a parameter must be in .param, not " + quoted(cursor.peek()));
        parameters.push_back(read_variable(cursor));
    } while (cursor.accept(","));
    cursor.expect(")");
    return parameters;
}

void skip_braces(Cursor& cursor) {
    cursor.expect("{");
    for (int depth = 1; depth;) {
        Text text = cursor.next();
        depth += (text[0] == '{') - (text[0] == '}');
    }
}

Function read_function(Cursor& cursor) {
    Function function;
    function.entry = cursor.next() == ".entry";
    function.results = read_parameters(cursor);
    function.name = cursor.next();
    function.parameters = read_parameters(cursor);
    while (cursor.peek() != "{") {
        if (cursor.accept(";")) return function;
        Text directive = cursor.next();
        if (directive == ".maxntid" || directive == ".reqntid") {
            u32 sizes[3] = {1, 1, 1}, axis = 0;
            do sizes[axis++] = cursor.number();
            while (axis < 3 && cursor.accept(","));
            function.max_threads = std::min(1024u, sizes[0] * sizes[1] * sizes[2]);
            if (directive == ".reqntid") std::copy_n(sizes, 3, function.required_block);
        } else if (directive == ".minnctapersm" || directive == ".maxnreg") {
            cursor.number();
        } else if (directive != ".noreturn") {
            cursor.refuse("unknown directive " + quoted(directive));
        }
    }
    function.body = cursor.token;
    skip_braces(cursor);
    return function;
}

}  // namespace

Type type_named(Text name) {
    static const struct { Text name; Type type; } TYPES[] = {
        {"b32", {'b', 32}}, {"b64", {'b', 64}}, {"f32", {'f', 32}}, {"s32", {'s', 32}}, {"s64", {'s', 64}},
        {"u32", {'u', 32}}, {"u64", {'u', 64}}, {"b16", {'b', 16}}, {"s16", {'s', 16}}, {"u16", {'u', 16}},
        {"b8", {'b', 8}},   {"s8", {'s', 8}},   {"u8", {'u', 8}},   {"f64", {'f', 64}}, {"pred", {'p', 32}},
        {"f16", {'h', 16}}, {"bf16", {'g', 16}}, {"tf32", {'t', 32}}, {"f16x2", {'h', 16, true}},
        {"bf16x2", {'g', 16, true}},
    };
    for (auto& known : TYPES)
        if (known.name == name) return known.type;
    return {};
}

Text Cursor::next() {
    if (peek().empty()) refuse("the text ends too soon");
    return token++->text;
}

void Cursor::expect(Text text) {
    if (!accept(text)) refuse("expected " + quoted(text) + ", but found " + quoted(peek()));
}

bool Cursor::at_number() const { return peek() == "-" || (!peek().empty() && is_digit(peek()[0])); }

void Cursor::skip_line() {
    for (u32 line = token->line; token->line == line && !peek().empty();) token++;
}

u64 Cursor::number(Type type) {
    bool negative = accept("-");
    if (!at_number()) refuse("expected a number, but found " + quoted(peek()));
    Text text = next();
    char prefix = text.size() > 2 && text[0] == '0' ? text[1] | 32 : 0, *end;
    bool hex_float = prefix == 'f' || prefix == 'd', decimal_float = text.find('.') != Text::npos;
    u64 bits = decimal_float  ? bits_as<u64>(strtod(text.data(), &end))
               : hex_float    ? strtoull(text.data() + 2, &end, 16)
               : prefix == 'b' ? strtoull(text.data() + 2, &end, 2)
                              : strtoull(text.data(), &end, 0);
    if (end + (*end == 'U') != text.end()) refuse(quoted(text) + " is not a number");
    if (!hex_float && !decimal_float) {
        if (type.kind == 'f') refuse("the integer " + quoted(text) + " stands where a float must");
        return negative ? -bits : bits;
    }
    if (prefix == 'f' && !type.wide()) return negative ? bits ^ 0x80000000 : bits;
    double value = prefix == 'f' ? bits_as<float>(u32(bits)) : bits_as<double>(bits);
    if (negative) value = -value;
    return type.wide() ? bits_as<u64>(value) : bits_as<u32>(float(value));
}

Variable read_variable(Cursor& cursor) {
    Variable variable;
    variable.space = cursor.next();
    bool pointer = false;  // what follows .ptr describes its target
    u64 count = 1;
    while (cursor.peek().starts_with(".")) {
        Text word = cursor.next();
        if (word.starts_with(".ptr")) pointer = true;
        if (word.ends_with(".align")) {
            u64 alignment = cursor.number();
            if (!pointer) variable.alignment = alignment;
        } else if (word == ".v2" || word == ".v4") {
            count = word[2] - '0';
        } else if (Type type = type_named(word.substr(1)); type.kind) {
            variable.type = type;
        } else if (!pointer) {
            cursor.refuse("unknown directive " + quoted(word));
        }
    }
    if (!variable.type.kind) cursor.refuse("a variable has no type");
    variable.name = cursor.next();
    variable.size = variable.type.bytes() * count;
    variable.alignment = std::max(variable.alignment, variable.size);
    while (cursor.accept("[")) {
        variable.unsized = cursor.peek() == "]";
        variable.size *= variable.unsized ? 0 : cursor.number();
        cursor.expect("]");
    }
    if (cursor.accept("=")) read_initialiser(cursor, variable);
    if (variable.unsized) variable.size = variable.initial.size();
    if (variable.initial.size() > variable.size) cursor.refuse(quoted(variable.name) + " has too many initial values");
    return variable;
}

void parse(Program& program) {
    program.tokens = tokenize(program.text);
    Cursor cursor{program.tokens.data()};
    cursor.expect(".version");
    program.version = int(strtod(cursor.next().data(), nullptr) * 10 + 0.5);
    cursor.expect(".target");
    Text target = cursor.next();
    if (!target.starts_with("sm_")) cursor.refuse("unknown target " + quoted(target));
    program.architecture = atoi(target.data() + 3);
    program.exact_architecture = target.ends_with("a");
    while (cursor.accept(",")) cursor.next();
    cursor.expect(".address_size");
    cursor.expect("64");
    while (!cursor.peek().empty()) {
        Text word = cursor.peek();
        if (word == ".visible" || word == ".extern" || word == ".weak" || word == ".common") {
            cursor.next();
        } else if (word == ".entry" || word == ".func") {
            if (Function function = read_function(cursor); function.body) program.functions.push_back(function);
        } else if (word == ".global" || word == ".const" || word == ".shared") {
            program.variables.push_back(read_variable(cursor));
            cursor.expect(";");
        } else if (word == ".file" || word == ".pragma") {
            cursor.skip_line();
        } else if (cursor.accept(".section")) {
            cursor.next();
            skip_braces(cursor);
        } else {
            cursor.refuse("unknown directive " + quoted(word));
        }
    }
}
