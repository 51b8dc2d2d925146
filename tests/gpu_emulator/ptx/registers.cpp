// Lets registers that are never live together share their bytes (a linear scan), so that a warp's thousands of
// virtual registers fit in the processor's first cache.
#include <algorithm>

#include "ptx/layout.h"

namespace {

struct Interval {
    s32 first = INT32_MAX, last = -1;
    void cover(s32 pc) { first = std::min(first, pc), last = std::max(last, pc); }
};

std::vector<Interval> live_intervals(const std::vector<Instruction>& code, const std::vector<RegisterInfo>& registers,
                                     const std::vector<bool>& preset) {
    std::vector<BasicBlock> blocks = basic_blocks(code);
    std::vector<std::vector<int>> predecessors(blocks.size()), read_first(registers.size()), written(registers.size());
    std::vector<Interval> intervals(registers.size());
    for (int b = 0; b < int(blocks.size()); b++) {
        for (int successor : {blocks[b].taken, blocks[b].next})
            if (successor >= 0) predecessors[successor].push_back(b);
        auto here = [b](const std::vector<int>& list) { return !list.empty() && list.back() == b; };
        for (u32 pc = blocks[b].begin; pc < blocks[b].end; pc++) {
            const Instruction& in = code[pc];
            for (int i = in.count; i >= 0; i--) {
                Reg reg = i == in.count ? in.guard : in.regs[i];
                if (reg == NO_REG || preset[reg]) continue;
                intervals[reg].cover(pc);
                if (registers[reg].temporary || here(written[reg])) continue;
                // A guarded write keeps the old value in some lanes, which is as good as reading it.
                auto& list = i < in.outputs && in.guard == NO_REG ? written[reg] : read_first[reg];
                if (!here(list)) list.push_back(b);
            }
        }
    }
    std::vector<Reg> live_in(blocks.size(), NO_REG), writes = live_in;
    for (Reg reg = 0; reg < registers.size(); reg++) {
        std::vector<int>& work = read_first[reg];
        for (int b : written[reg]) writes[b] = reg;
        while (!work.empty()) {
            int b = work.back();
            work.pop_back();
            if (live_in[b] == reg) continue;
            live_in[b] = reg;
            intervals[reg].cover(blocks[b].begin);
            for (int before : predecessors[b]) {
                intervals[reg].cover(blocks[before].end - 1);
                if (writes[before] != reg) work.push_back(before);
            }
        }
    }
    return intervals;
}

}  // namespace

void allocate_registers(Kernel& kernel, const std::vector<RegisterInfo>& registers) {
    std::vector<u32> offsets(registers.size());
    std::vector<bool> preset(registers.size());
    auto fresh = [&](bool wide) { return (kernel.register_bytes += LANES * (wide ? 8 : 4)) - LANES * (wide ? 8 : 4); };
    for (Preset& entry : kernel.presets) {
        preset[entry.reg] = true;
        entry.reg = offsets[entry.reg] = fresh(entry.wide);
    }
    std::vector<Interval> intervals = live_intervals(kernel.code, registers, preset);
    // Lists, linked through the registers, of those that start and end at each instruction.
    std::vector<Reg> starting(kernel.code.size(), NO_REG), ending = starting, next_start(registers.size()), next_end = next_start;
    for (Reg reg = 0; reg < registers.size(); reg++) {
        if (intervals[reg].last < 0) continue;
        next_start[reg] = starting[intervals[reg].first], starting[intervals[reg].first] = reg;
        next_end[reg] = ending[intervals[reg].last], ending[intervals[reg].last] = reg;
    }
    std::vector<u32> unused[2];
    for (u32 pc = 0; pc < kernel.code.size(); pc++) {
        for (Reg reg = starting[pc]; reg != NO_REG; reg = next_start[reg]) {
            std::vector<u32>& pool = unused[registers[reg].wide];
            if (pool.empty()) pool.push_back(fresh(registers[reg].wide));
            offsets[reg] = pool.back();
            pool.pop_back();
        }
        for (Reg reg = ending[pc]; reg != NO_REG; reg = next_end[reg]) unused[registers[reg].wide].push_back(offsets[reg]);
        Instruction& in = kernel.code[pc];
        for (int i = 0; i < in.count; i++) {
            in.wide |= registers[in.regs[i]].wide << i;
            in.regs[i] = offsets[in.regs[i]];
        }
        if (in.guard != NO_REG) in.guard = offsets[in.guard];
    }
}
