// Puts basic blocks in topological order, with each loop in one piece that ends in its only backward branch.
// Lanes that part then meet again at the first block that they share, as they do on hardware.
#include "ptx/layout.h"

#include <algorithm>

std::vector<BasicBlock> basic_blocks(const std::vector<Instruction>& code) {
    std::vector<int> block_at(code.size() + 1, -1);
    block_at[0] = 0;
    for (u32 pc = 0; pc < code.size(); pc++) {
        if (code[pc].flow == Flow::Branch) block_at[code[pc].value] = 0;
        if (code[pc].flow == Flow::Branch || code[pc].flow == Flow::Exit) block_at[pc + 1] = 0;
    }
    std::vector<BasicBlock> blocks;
    for (u32 pc = 0; pc < code.size(); pc++) {
        if (block_at[pc] == 0) block_at[pc] = blocks.size(), blocks.push_back({pc, pc});
        blocks.back().end++;
    }
    for (BasicBlock& block : blocks) {
        const Instruction& last = code[block.end - 1];
        if (last.flow == Flow::Branch) block.taken = block_at[last.value];
        if (last.guard != NO_REG || (last.flow != Flow::Branch && last.flow != Flow::Exit)) block.next = block_at[block.end];
    }
    return blocks;
}

namespace {

using Component = std::vector<int>;  // its header comes last

struct Orderer {
    std::vector<BasicBlock> blocks;
    std::vector<int> order;
    struct Span { int header, latch, depth; };
    std::vector<Span> loops;

    // Tarjan's algorithm. A block outside the part being ordered is DONE.
    static constexpr int DONE = 1 << 30;
    std::vector<int> number, stack;
    int counter = 0;

    int visit(int block, std::vector<Component>& found) {
        if (number[block]) return number[block];
        int own = number[block] = ++counter, lowest = own;
        stack.push_back(block);
        for (int successor : {blocks[block].taken, blocks[block].next})
            if (successor >= 0) lowest = std::min(lowest, visit(successor, found));
        if (lowest < own) return lowest;
        found.emplace_back();
        do {
            found.back().push_back(stack.back());
            number[stack.back()] = DONE;
            stack.pop_back();
        } while (found.back().back() != block);
        return DONE;
    }

    void arrange(int entry, int depth) {
        std::vector<Component> found;
        visit(entry, found);
        std::reverse(found.begin(), found.end());
        for (const Component& component : found) {
            int header = component.back();
            if (component.size() == 1 && blocks[header].taken != header) {
                order.push_back(header);
                continue;
            }
            int latch = blocks.size();
            blocks.push_back({0, 0, -1, header});
            number.push_back(DONE);
            for (int block : component) {
                number[block] = 0;
                if (blocks[block].taken == header) blocks[block].taken = latch;
                if (blocks[block].next == header) blocks[block].next = latch;
            }
            arrange(header, depth + 1);
            order.push_back(latch);
            loops.push_back({header, latch, depth + 1});
        }
    }
};

}  // namespace

void order_blocks(Kernel& kernel) {
    Orderer orderer{basic_blocks(kernel.code)};
    orderer.number.resize(orderer.blocks.size());
    orderer.arrange(0, 0);
    const std::vector<int>& order = orderer.order;
    std::vector<Instruction> code;
    code.reserve(kernel.code.size() + order.size());
    std::vector<u32> begins(orderer.blocks.size()), ends = begins;
    for (size_t i = 0; i < order.size(); i++) {
        const BasicBlock& block = orderer.blocks[order[i]];
        int following = i + 1 < order.size() ? order[i + 1] : -1, next = block.next;
        begins[order[i]] = code.size();
        code.insert(code.end(), kernel.code.begin() + block.begin, kernel.code.begin() + block.end);
        if (block.taken >= 0 && block.taken == following) {
            code.back().value = next;
            code.back().negated ^= true;
            if (next < 0) code.pop_back();
            next = -1;
        } else if (block.taken >= 0) {
            code.back().value = block.taken;
        }
        if (next >= 0 && next != following) {
            Instruction jump;
            jump.flow = Flow::Branch;
            jump.value = next;
            jump.line = kernel.code[orderer.blocks[next].begin].line;
            code.push_back(jump);
        }
        ends[order[i]] = code.size();
    }
    for (Instruction& in : code) {
        if (in.flow == Flow::Branch) in.value = begins[in.value];
        in.plain = in.flow == Flow::Next && in.guard == NO_REG;
    }
    for (auto [header, latch, depth] : orderer.loops)
        kernel.loops.push_back({begins[header], ends[latch], kernel.code[orderer.blocks[header].begin].line, u32(depth)});
    kernel.code = std::move(code);
}
