// Reads a kernel's body: declarations, labels, control flow and calls, which are inlined.
#include "ptx/scopes.h"

namespace {

constexpr size_t DEEPEST_SCOPE = 64;
constexpr u64 NO_LABEL = ~0ull;

struct Choice {
    void (*usual)(Decoder&) = nullptr;
    void (*floating)(Decoder&) = nullptr;
};

const std::unordered_map<Text, Choice>& rules() {
    static const auto* table = [] {
        auto* table = new std::unordered_map<Text, Choice>;
        for (auto family : {integer_rules, float_rules, move_rules, conversion_rules, memory_rules, atomic_rules, warp_rules, matrix_rules})
            for (const Rule& rule : family())
                for (const char* at = rule.opcodes; *at; at += *at == ' ') {
                    Text opcode(at, strcspn(at, " "));
                    (family == float_rules ? (*table)[opcode].floating : (*table)[opcode].usual) = rule.decode;
                    at += opcode.size();
                }
        return table;
    }();
    return *table;
}

Operand read_operand(Cursor& cursor) {
    Operand operand;
    if (cursor.peek() == "{" || cursor.peek() == "(") {
        Text closing = cursor.next() == "{" ? "}" : ")";
        operand.kind = Operand::List;
        while (!cursor.accept(closing)) operand.items.push_back(read_operand(cursor)), cursor.accept(",");
        return operand;
    }
    bool bracket = cursor.accept("[");
    operand.negated = cursor.accept("!");
    operand.kind = bracket ? Operand::Address : cursor.at_number() ? Operand::Number : Operand::Name;
    operand.token = cursor.token;
    cursor.accept("-");
    cursor.next();
    if (cursor.accept("+") || cursor.peek() == "-") operand.offset = cursor.number();
    if (bracket) cursor.expect("]");
    if (!cursor.accept("|")) return operand;
    return {Operand::List, nullptr, false, 0, {operand, read_operand(cursor)}};
}

struct Reader {
    Decoder& d;
    Decoder::State& state;

    u64 new_label() { return state.labels.push_back(0), state.labels.size() - 1; }
    void put_label(u64 label) { state.labels[label] = state.kernel.code.size(); }
    void branch(u64 label) { d.emit(nullptr, {}, {}, Flow::Branch).value = label; }

    u64 label_named(const Token* token) {
        d.require(token);
        Symbol symbol = state.find(*token);
        return d.require(symbol.kind == Symbol::Label), symbol.value;
    }

    // A branch may come before its label.
    void declare_labels(Cursor cursor) {
        for (int depth = 0; depth >= 0;) {
            Text text = cursor.next();
            depth += (text[0] == '{') - (text[0] == '}');
            if (depth || cursor.peek() != ":") continue;
            if (cursor.peek(1) == ".branchtargets") state.scopes.back()[text] = {Symbol::Targets, 0, 0, {}, cursor.token + 2};
            else state.scopes.back()[text] = {Symbol::Label, new_label()};
        }
    }

    void declare_registers(Cursor& cursor) {
        Text name = cursor.next();
        Type type = type_named(name.substr(1));
        if (!type.kind) cursor.refuse("unknown type of register " + quoted(name));
        do {
            Symbol& symbol = state.scopes.back()[cursor.next()] = {Symbol::Register, state.registers.size()};
            if (cursor.accept("<")) symbol.count = cursor.number(), cursor.expect(">");
            for (u32 i = 0; i < std::max(symbol.count, 1u); i++) state.registers.push_back({type.wide(), false, type.kind == 'p'});
        } while (cursor.accept(","));
        cursor.expect(";");
    }

    void indexed_branch() {
        d.require(d.take("idx") && state.guard == NO_REG && d.operand(1).token);
        Symbol table = state.find(*d.operand(1).token);
        d.require(table.kind == Symbol::Targets);
        Reg index = d.read(0, B32);
        Cursor cursor{table.targets};
        for (u32 i = 0; i == 0 || cursor.accept(","); i++, cursor.next()) {
            Reg chosen = d.apply([](u32 a, u32 b) -> u32 { return a == b; }, index, d.constant(i));
            branch(label_named(cursor.token));
            d.last().guard = chosen;
            d.last().negated = false;
        }
        d.emit([](Warp& warp, const Instruction& in) {
            fault(warp, in, warp.first_active(), LAUNCH_FAILED, "the index of brx is out of range");
        }, {}, {});
    }

    void call() {
        size_t at = d.operand(0).kind == Operand::List;
        d.require(d.operand(at).token && d.operands.size() <= at + 2);
        const Function* callee = nullptr;
        for (const Function& function : state.program.functions)
            if (function.name == d.operand(at).token->text && !function.entry) callee = &function;
        if (!callee) throw Refusal{state.statement->line, "unknown function " + quoted(d.operand(at).token->text)};
        Scope formals;
        auto bind = [&](const std::vector<Variable>& variables, const std::vector<Operand>& actuals) {
            d.require(variables.size() == actuals.size());
            for (size_t i = 0; i < actuals.size(); i++) {
                d.require(actuals[i].kind == Operand::Name);
                d.require((formals[variables[i].name] = state.find(*actuals[i].token)).space == Space::Local);
            }
        };
        bind(callee->results, at ? d.items(0) : std::vector<Operand>{});
        bind(callee->parameters, d.operands.size() > at + 1 ? d.items(at + 1) : std::vector<Operand>{});
        u64 after = new_label();
        if (state.guard != NO_REG) branch(after), d.last().negated ^= true;
        size_t visible = std::exchange(state.first_visible, state.scopes.size());
        body(*callee, formals, after);
        state.first_visible = visible;
        put_label(after);
    }

    void statement(Cursor& cursor, u64 return_label) {
        state.guard = NO_REG;
        if (cursor.accept("@")) {
            state.guard_negated = cursor.accept("!");
            Symbol symbol = state.find(*cursor.token);
            if (symbol.kind != Symbol::Register) cursor.refuse(quoted(cursor.peek()) + " is not a predicate");
            state.guard = symbol.value;
            cursor.next();
        }
        state.statement = cursor.token;
        state.first_emitted = state.kernel.code.size();
        state.modifiers.clear();
        Text rest = cursor.next();
        for (size_t dot; (dot = rest.rfind('.')) != Text::npos; rest = rest.substr(0, dot))
            state.modifiers.insert(state.modifiers.begin(), rest.substr(dot + 1));
        d.opcode = rest;
        d.operands.clear();
        while (!cursor.accept(";")) d.operands.push_back(read_operand(cursor)), cursor.accept(",");

        if (auto found = rules().find(d.opcode); found != rules().end()) {
            Choice choice = found->second;
            (choice.floating && (!choice.usual || d.peek_type().floating()) ? choice.floating : choice.usual)(d);
        } else {
            d.take("uni");
            if (d.opcode == "bra") branch(label_named(d.operand(0).token));
            else if (d.opcode == "ret" && return_label != NO_LABEL) branch(return_label);
            else if (d.opcode == "ret" || d.opcode == "exit") d.emit(nullptr, {}, {}, Flow::Exit);
            else if (d.opcode == "brx") indexed_branch();
            else if (d.opcode == "call" && state.modifiers.empty()) call();
            else d.refuse();
        }
        d.require(state.modifiers.empty());
    }

    void scope(Cursor& cursor, u64 return_label) {
        if (state.scopes.size() > DEEPEST_SCOPE) cursor.refuse("recursion is not emulated");
        cursor.expect("{");
        state.scopes.emplace_back();
        declare_labels(cursor);
        while (!cursor.accept("}")) {
            Text word = cursor.peek();
            if (word == "{") {
                scope(cursor, return_label);
            } else if (cursor.peek(1) == ":") {
                if (Symbol symbol = state.find(*cursor.token); symbol.kind == Symbol::Label) put_label(symbol.value);
                cursor.token += 2;
            } else if (word[0] != '.') {
                if (!cursor.accept(";")) statement(cursor, return_label);
            } else if (cursor.accept(".reg")) {
                declare_registers(cursor);
            } else if (word == ".local" || word == ".shared" || word == ".param") {
                // A function's variables are placed once, however often it is inlined.
                auto [placed, fresh] = state.placed.try_emplace(cursor.token);
                Variable variable = read_variable(cursor);
                if (fresh) placed->second = state.place(variable);
                state.scopes.back()[variable.name] = placed->second;
                cursor.expect(";");
            } else if (word == ".loc") {
                cursor.skip_line();
            } else if (word == ".pragma" || word == ".branchtargets") {
                while (cursor.next() != ";") {}
            } else {
                cursor.refuse("unknown directive " + quoted(word));
            }
        }
        state.scopes.pop_back();
    }

    void body(const Function& function, const Scope& formals, u64 return_label) {
        state.scopes.push_back(formals);
        Cursor cursor{function.body};
        scope(cursor, return_label);
        state.scopes.pop_back();
    }
};

}  // namespace

Kernel decode(const Program& program, const Function& function) {
    Decoder::State state{program};
    Decoder d{{}, {}, &state};
    Kernel& kernel = state.kernel;
    kernel.name = function.name;
    kernel.max_threads = function.max_threads;
    memcpy(kernel.required_block, function.required_block, sizeof kernel.required_block);
    Scope formals;
    for (const Variable& parameter : function.parameters) {
        u32 offset = round_up(kernel.parameter_bytes, parameter.alignment);
        kernel.parameters.push_back({offset, u32(parameter.size)});
        kernel.parameter_bytes = offset + parameter.size;
        formals[parameter.name] = {Symbol::Variable, offset, 0, Space::Param};
    }
    Reader{d, state}.body(function, formals, NO_LABEL);
    state.guard = NO_REG;
    state.statement = function.body;
    d.emit(nullptr, {}, {}, Flow::Exit);

    kernel.local_bytes = round_up(kernel.local_bytes, 16);
    kernel.dynamic_shared_start = round_up(kernel.static_shared, state.dynamic_alignment);
    for (u32 index : state.dynamic_addresses) kernel.presets[index].value += SHARED_START + kernel.dynamic_shared_start;
    for (Instruction& in : kernel.code)
        if (in.flow == Flow::Branch) in.value = state.labels[in.value];
    order_blocks(kernel);
    allocate_registers(kernel, state.registers);
    return std::move(kernel);
}
