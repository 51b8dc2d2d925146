#include "machine/counts.h"

#include <algorithm>
#include <unordered_map>

namespace {

constexpr u32 SECTOR = 32, BANKS = 32;

struct Site {
    u64 shared_requests = 0, conflicts = 0, read_sectors = 0, read_bytes = 0, written_sectors = 0, written_bytes = 0, mmas = 0;
};

}  // namespace

struct Counts {
    const Launch& launch;
    std::vector<Site> sites;
    std::unordered_map<u64, u32> block_reads;  // a bit for each byte of each sector
    u64 block_sectors = 0, block_bytes = 0;

    Site& site(const Instruction& in) { return sites[&in - launch.kernel->code.data()]; }
};

Counts* start_counts(const Launch& launch) { return new Counts{launch, std::vector<Site>(launch.kernel->code.size())}; }
void discard(Counts* counts) { delete counts; }
void count_mma(Counts& counts, const Instruction& in) { counts.site(in).mmas++; }

// Shared memory serves 128 bytes at a time: a warp of words, half a warp of 8 bytes, or a quarter of 16.
// Within such a phase, each further word that is wanted from the busiest bank is a conflict.
void count_shared(Counts& counts, const Instruction& in, const u64* addresses, Mask lanes, u32 size) {
    Site& site = counts.site(in);
    site.shared_requests++;
    u32 unit = std::max(size, 4u), phase = BANKS * 4 / unit;
    for (u32 first = 0; first < LANES; first += phase) {
        u32 wanted[BANKS][LANES], depth[BANKS] = {}, deepest = 1;
        for (u32 lane = first; lane < first + phase; lane++) {
            if (!(lanes >> lane & 1)) continue;
            u32 word = u32(addresses[lane]) / unit, bank = word % phase;
            u32* end = wanted[bank] + depth[bank];
            if (std::find(wanted[bank], end, word) != end) continue;
            *end = word;
            deepest = std::max(deepest, ++depth[bank]);
        }
        site.conflicts += deepest - 1;
    }
}

void count_global(Counts& counts, const Instruction& in, const u64* addresses, Mask lanes, u32 size, bool read) {
    u64 sectors[LANES];
    u32 used[LANES];
    int count = 0;
    EACH_LANE_OF(lanes, lane) {
        u64 sector = addresses[lane] / SECTOR;
        int at = count - 1;
        while (at >= 0 && sectors[at] != sector) at--;
        if (at < 0) sectors[at = count++] = sector, used[at] = 0;
        used[at] |= u32((1ull << size) - 1) << addresses[lane] % SECTOR;
    }
    Site& site = counts.site(in);
    (read ? site.read_sectors : site.written_sectors) += count;
    for (int i = 0; i < count; i++) {
        (read ? site.read_bytes : site.written_bytes) += __builtin_popcount(used[i]);
        if (read) counts.block_reads[sectors[i]] |= used[i];
    }
}

void count_block_end(Counts& counts) {
    counts.block_sectors += counts.block_reads.size();
    for (auto [sector, used] : counts.block_reads) counts.block_bytes += __builtin_popcount(used);
    counts.block_reads.clear();
}

std::string report(const Counts& counts) {
    const Launch& launch = counts.launch;
    const Kernel& kernel = *launch.kernel;
    std::string sites;
    for (u32 pc = 0; pc < kernel.code.size(); pc++) {
        const Site& site = counts.sites[pc];
        if (!(site.shared_requests | site.read_sectors | site.written_sectors | site.mmas)) continue;
        std::string loops;
        for (const Loop& loop : kernel.loops)
            if (loop.begin <= pc && pc < loop.end) loops = format("%u%s", loop.line, loops.empty() ? "" : ",") + loops;
        sites += format(R"(%s{"line":%u,"loops":[%s],"shared_requests":%lu,"bank_conflicts":%lu,"read_sectors":%lu,)"
                        R"("read_bytes":%lu,"written_sectors":%lu,"written_bytes":%lu,"mmas":%lu})",
                        sites.empty() ? "" : ",", kernel.code[pc].line, loops.c_str(), site.shared_requests,
                        site.conflicts, site.read_sectors, site.read_bytes, site.written_sectors, site.written_bytes,
                        site.mmas);
    }
    return format(R"({"kernel":"%s","device":%d,"grid":[%u,%u,%u],"block":[%u,%u,%u],"shared_bytes":%u,)"
                  R"("fetched_bytes":%lu,"used_bytes":%lu,"sites":[%s]})" "\n",
                  kernel.name.c_str(), launch.device, launch.grid.x, launch.grid.y, launch.grid.z, launch.block.x,
                  launch.block.y, launch.block.z, kernel.static_shared + launch.dynamic_shared,
                  counts.block_sectors * SECTOR, counts.block_bytes, sites.c_str());
}
