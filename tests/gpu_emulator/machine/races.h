// Finds two warps that touch a byte of shared memory with no barrier between, where one of them changes it.
#pragma once
#include "machine/warp.h"

struct Races {
    // For each byte, since the last barrier: 0, or a warp's index plus one, or 255 for several.
    std::vector<u8> writers, readers;

    // Bytes that a second warp is about to write, which is harmless if it writes what is there.
    struct Rewrite {
        u32 offset;
        u8 value;
        int lane;
    };
    std::vector<Rewrite> rewrites;
    const Warp* rewriter = nullptr;
    const Instruction* rewriting = nullptr;

    explicit Races(u64 bytes) : writers(bytes), readers(bytes) {}
    void access(const Warp&, const Instruction&, u8* const* places, Mask, u32 size, Access);  // just before it
    void pass_barrier();
    void check_rewrites();
};
