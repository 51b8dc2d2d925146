// Stream-ordered allocation. An address is given at once, but its bytes are usable only between the
// allocation and the free, as the stream reaches them.
#include <algorithm>

#include "driver/driver.h"

struct Pool : Object {
    static constexpr Kind KIND = POOL;
    u64 threshold = 0, reserved = 0, used = 0;
    bool destroyed = false;
    struct Unused { Region region; Position freed; };
    std::vector<Unused> unused;

    void trim(u64 kept) {
        std::erase_if(unused, [&](const Unused& block) {
            if (reserved - block.region.size < kept || !reached(block.freed)) return false;
            return reserved -= block.region.size, release(block.region.start), true;
        });
    }

    // The smallest that fits and that is free by then.
    Region reuse(u64 size, const Stream* stream) {
        auto best = unused.end();
        for (auto block = unused.begin(); block != unused.end(); block++) {
            if (block->region.size < size || (block->freed.stream.get() != stream && !reached(block->freed))) continue;
            if (best == unused.end() || std::pair(block->region.size, block->region.start) < std::pair(best->region.size, best->region.start)) best = block;
        }
        if (best == unused.end()) return {};
        Region region = best->region;
        return unused.erase(best), region;
    }
};

namespace {

struct PoolProperties {
    int allocation_type, handle_types, location_type, device;
};

enum { RELEASE_THRESHOLD = 4, RESERVED_NOW = 5, USED_NOW = 7 };

// The free has taken effect.
void retire(u64 address) {
    Allocation& allocation = driver.allocations.at(address);
    allocation.usable = 0;
    if (!allocation.pool) release(address);
}

}  // namespace

void trim_pools(Context& context) {
    for (auto& pool : context.pools) pool->trim(pool->destroyed ? 0 : pool->threshold);
    std::erase_if(context.pools, [](auto& pool) { return pool->destroyed && !pool->reserved; });
}

bool is_kept(const Allocation& allocation) { return !allocation.freed || (allocation.pool && !allocation.pool->destroyed); }

void return_to_pool(Allocation& allocation, Position freed) {
    allocation.freed = true;
    allocation.pool->used -= allocation.region.size;
    allocation.pool->unused.push_back({allocation.region, freed});
}

EXPORT Result cuMemPoolCreate(Handle* handle, const PoolProperties* properties) {
    CALL(CONTEXT, {
        require(properties && properties->allocation_type == 1 && properties->location_type == 1);
        if (properties->handle_types || properties->device != current().device)
            refuse(ERROR_NOT_SUPPORTED, "only private pools of the current device are emulated");
        current().pools.push_back(create<Pool>(handle));
    });
}

EXPORT Result cuMemPoolDestroy(Handle handle) {
    CALL(INITIALISED, {
        auto pool = find<Pool>(handle);
        pool->destroyed = true;
        driver.objects.erase(handle);
        trim_pools(*pool->context);
    });
}

EXPORT Result cuMemPoolTrimTo(Handle handle, size_t kept) { CALL(INITIALISED, { find<Pool>(handle)->trim(kept); }); }

EXPORT Result cuMemPoolSetAttribute(Handle handle, int which, const u64* setting) {
    CALL(INITIALISED, { require(setting && which == RELEASE_THRESHOLD), find<Pool>(handle)->threshold = *setting; });
}

EXPORT Result cuMemPoolGetAttribute(Handle handle, int which, u64* result) {
    CALL(INITIALISED, {
        auto pool = find<Pool>(handle);
        require(result && (which == RELEASE_THRESHOLD || which == RESERVED_NOW || which == USED_NOW));
        *result = which == RELEASE_THRESHOLD ? pool->threshold : which == RESERVED_NOW ? pool->reserved : pool->used;
    });
}

EXPORT Result cuMemAllocFromPoolAsync(u64* address, size_t size, Handle pool_handle, Handle stream_handle) {
    CALL(INITIALISED, {
        auto pool = find<Pool>(pool_handle);
        auto stream = find_stream(stream_handle);
        require(address), *address = 0;
        if (!size) return;
        Context& context = *pool->context;
        Region region = pool->reuse(size, stream.get());
        if (!region.size) {
            if (context.allocated + size > u64(value("memory"))) drain(context), pool->trim(0);
            region = allocate(context, size, false);
            pool->reserved += size;
            driver.allocations.at(region.start).usable = 0;
        }
        Allocation& allocation = driver.allocations.at(region.start);
        allocation.pool = pool.get();
        allocation.freed = false;
        pool->used += region.size;
        enqueue(stream, [start = region.start, size] {
            auto found = driver.allocations.find(start);
            if (found == driver.allocations.end()) refuse(ERROR_ILLEGAL_ADDRESS, "memory was freed before its stream had allocated it");
            poison(found->second.region.bytes, found->second.usable = size);
        });
        *address = region.start;
    });
}

EXPORT Result cuMemFreeAsync(u64 address, Handle handle) {
    CALL(INITIALISED, {
        auto stream = find_stream(handle);
        if (!address) return;
        auto found = driver.allocations.find(address);
        require(found != driver.allocations.end() && !found->second.host && !found->second.in_module && !found->second.freed);
        enqueue(stream, [address] { retire(address); });
        found->second.freed = true;
        if (found->second.pool) return_to_pool(found->second, end_of(stream));
    });
}
