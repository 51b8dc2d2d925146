// Checks the bounds and the alignment of every access.
#include "machine/counts.h"
#include "machine/races.h"

namespace {

Region global_region(Block& block, u64 address) {
    for (const Region& region : block.recent)
        if (address - region.start < region.size) return region;
    return block.recent[block.next_recent++ % 8] = find_region(address, block.launch->device);
}

// Takes a generic address out of its window.
Space resolve(u64& address) {
    u64 window = address >> 56 << 56;
    if (window != SHARED_WINDOW && window != LOCAL_WINDOW && window != PARAM_WINDOW) return Space::Global;
    address -= window;
    return window == SHARED_WINDOW ? Space::Shared : window == LOCAL_WINDOW ? Space::Local : Space::Param;
}

Region region_of(Warp& warp, Space space, u64 address, int lane) {
    const Launch& launch = *warp.block->launch;
    u32 local = launch.kernel->local_bytes;
    switch (space) {
        case Space::Shared: return warp.block->shared;
        case Space::Local: return {0, local, warp.local + u64(lane) * local};
        case Space::Param: return {0, launch.parameters.size(), const_cast<u8*>(launch.parameters.data())};
        default: return global_region(*warp.block, address);
    }
}

void observe(Warp& warp, const Instruction& in, Space space, const u64* addresses, u8** found, Mask lanes, u32 size, Access access) {
    Block& block = *warp.block;
    if (block.races && space == Space::Shared) block.races->access(warp, in, found, lanes, size, access);
    if (!block.counts || !lanes) return;
    if (space == Space::Shared) count_shared(*block.counts, in, addresses, lanes, size);
    if (space == Space::Global) count_global(*block.counts, in, addresses, lanes, size, access == Access::Read);
}

[[noreturn]] void refuse(Warp& warp, const Instruction& in, int lane, Space space, u64 address, u32 size, Access access) {
    static const char* const SPACES[] = {"generic", "global", "shared", "local", "param"};
    static const char* const ACCESSES[] = {"read", "write", "update"};
    Region region = region_of(warp, space, address, lane);
    std::string where = space == Space::Global
                            ? describe_address(address)
                            : format("byte %ld of %lu", s64(address - region.start), region.size);
    bool misaligned = address % size;
    fault(warp, in, lane, misaligned ? MISALIGNED_ADDRESS : ILLEGAL_ADDRESS,
          format("%s %s %s of %u bytes at address 0x%lx (%s)", misaligned ? "misaligned" : "out-of-bounds",
                 SPACES[int(space)], ACCESSES[int(access)], size, address, where.c_str()));
}

alignas(64) u8 scratch[64];

void locate_each(Warp& warp, const Instruction& in, Space space, u64* addresses, u32 size, Access access, u8** found, const u32* lengths) {
    Mask lanes_in[5] = {};
    EACH_LANE(lane) found[lane] = scratch;
    EACH_LANE_OF(warp.active, lane) {
        u64& address = addresses[lane];
        Space own = space == Space::Generic ? resolve(address) : space;
        Region region = region_of(warp, own, address, lane);
        u64 offset = address - region.start;
        bool read_only = own == Space::Param && access != Access::Read;
        if (address & (size - 1) || offset >= region.size || region.size - offset < (lengths ? lengths[lane] : size) || read_only)
            refuse(warp, in, lane, own, address, size, access);
        found[lane] = region.bytes + offset;
        lanes_in[int(own)] |= 1u << lane;
    }
    for (Space own : {Space::Global, Space::Shared}) observe(warp, in, own, addresses, found, lanes_in[int(own)], size, access);
}

}  // namespace

void locate(Warp& warp, const Instruction& in, int operand, Space space, s64 offset, u32 size, Access access, u8** found, const u32* lengths) {
    alignas(64) u64 addresses[LANES];
    if (in.wide >> operand & 1) {
        const u64* base = warp.at<u64>(in.regs[operand]);
        EACH_LANE(lane) addresses[lane] = base[lane] + offset;
    } else {
        const u32* base = warp.at<u32>(in.regs[operand]);
        EACH_LANE(lane) addresses[lane] = u32(base[lane] + u32(offset));
    }
    // Nearly always, every lane is in the same region as the first.
    u64 first = addresses[warp.first_active()];
    Space own = space == Space::Generic && first >> 56 == 0 ? Space::Global : space;
    if (own == Space::Global || own == Space::Shared) {
        Region region = own == Space::Shared ? warp.block->shared : global_region(*warp.block, first);
        u64 last = region.size - size, bad = region.size < size, active = warp.active;
        EACH_LANE(lane) {
            u64 at = addresses[lane] - region.start, on = active & LANE_BIT[lane] ? ~0ull : 0;
            bad |= on & ((at > last ? 1 : 0) | (addresses[lane] & (size - 1)));
            found[lane] = reinterpret_cast<u8*>(on ? u64(region.bytes) + at : u64(scratch));
        }
        if (!bad) return observe(warp, in, own, addresses, found, warp.active, size, access);
    }
    locate_each(warp, in, space, addresses, size, access, found, lengths);
}
