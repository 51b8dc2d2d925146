#include "machine/races.h"

#include <algorithm>

namespace {

[[noreturn]] void report(const Warp& warp, const Instruction& in, int lane, u32 offset, const char* other) {
    fault(warp, in, lane, LAUNCH_FAILED,
          format("race: another warp has %s byte %u of shared memory since the last barrier", other, offset));
}

// The usual case, without a branch for each byte. Returns whether anything needs a closer look.
template <u32 SIZE> bool mark_reads(Races& races, u8* const* places, const u8* start, Mask lanes, u8 own) {
    typedef u8 Bytes __attribute__((vector_size(SIZE), aligned(1)));
    Bytes foreign = {};
    EACH_LANE_OF(lanes, lane) {
        Bytes writer = *reinterpret_cast<Bytes*>(&races.writers[places[lane] - start]);
        Bytes& reader = *reinterpret_cast<Bytes*>(&races.readers[places[lane] - start]);
        foreign |= Bytes((writer != 0) & (writer != own));
        reader = Bytes((reader != 0) & (reader != own)) | own;
    }
    Bytes none = {};
    return memcmp(&foreign, &none, SIZE);
}

}  // namespace

// An atomic counts as a read, since it races only with plain writes. A load that polls is left out.
void Races::access(const Warp& warp, const Instruction& in, u8* const* places, Mask lanes, u32 size, Access access) {
    check_rewrites();
    const u8* start = warp.block->shared.bytes;
    u8 own = warp.index + 1;
    if (access == Access::Read && in.flow == Flow::Yield) return;
    if (access != Access::Write) {
        auto mark = size == 16 ? mark_reads<16> : size == 8 ? mark_reads<8> : size == 4 ? mark_reads<4> : size == 2 ? mark_reads<2> : mark_reads<1>;
        if (!mark(*this, places, start, lanes, own)) return;
    }
    rewriter = &warp, rewriting = &in;
    EACH_LANE_OF(lanes, lane) {
        for (u32 at = places[lane] - start, end = at + size; at < end; at++) {
            bool written = writers[at] && writers[at] != own;
            if (access != Access::Write) {
                if (written) report(warp, in, lane, at, "written");
                continue;
            }
            if (readers[at] && readers[at] != own) report(warp, in, lane, at, "read");
            if (written) rewrites.push_back({at, start[at], int(lane)});
            writers[at] = own;
        }
    }
}

void Races::check_rewrites() {
    for (auto [offset, value, lane] : rewrites)
        if (rewriter->block->shared.bytes[offset] != value) report(*rewriter, *rewriting, lane, offset, "written");
    rewrites.clear();
}

void Races::pass_barrier() {
    check_rewrites();
    std::fill(writers.begin(), writers.end(), 0);
    std::fill(readers.begin(), readers.end(), 0);
}
