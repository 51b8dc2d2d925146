// Counts of bank conflicts and of memory sectors, for one launch.
#pragma once
#include "machine/warp.h"

Counts* start_counts(const Launch&);
void count_shared(Counts&, const Instruction&, const u64* addresses, Mask, u32 size);
void count_global(Counts&, const Instruction&, const u64* addresses, Mask, u32 size, bool read);
void count_mma(Counts&, const Instruction&);
void count_block_end(Counts&);
std::string report(const Counts&);
void discard(Counts*);
