// The two passes between decoding a kernel and running it.
#pragma once
#include "machine/kernel.h"

struct RegisterInfo {
    bool wide;
    bool temporary;  // lives within one PTX statement
    bool predicate = false;
};

struct BasicBlock {
    u32 begin, end;
    int taken = -1, next = -1;  // its successors
};

std::vector<BasicBlock> basic_blocks(const std::vector<Instruction>&);
void order_blocks(Kernel&);
void allocate_registers(Kernel&, const std::vector<RegisterInfo>&);
