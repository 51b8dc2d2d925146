#pragma once
#include "machine/warp.h"

// For each block. A kernel that never ends must fail, and not hang the tests.
constexpr u64 MOST_POLLS = 1 << 26, MOST_BRANCHES = 1 << 29;

// What the warps of a block share in taking turns.
struct Turn {
    Order order;
    u64 polls = 0, branches = 0;

    bool lanes_alone() const { return order == Order::LanesForward || order == Order::LanesReverse; }
};

void run_warp(Warp&, Turn&);
