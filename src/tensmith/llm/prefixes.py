"""Finds how much of a prompt every store of the cache has computed already."""

from tensmith.llm.page_pool import PagePool, prefix_after
from tensmith.llm.stores import RELEASED
from tensmith.runtime.pages import PAGE


def whole_pages(pools: list[PagePool], root: bytes, ids: list[int]) -> tuple[list[list[int]], bytes]:
    """A table for each store, from which a run can go on, and the name of the ids that those cover."""
    tables: list[list[int]] = [[] for _ in pools]
    gaps, prefix, best = [-1] * len(pools), root, (0, root)  # the latest page that each store lacks
    for number, start in enumerate(range(0, len(ids) - PAGE + 1, PAGE)):
        for store, pool in enumerate(pools):
            count, page = pool.best_after(prefix, ids[start : start + PAGE])
            tables[store].append(page)
            gaps[store] = gaps[store] if count == PAGE else number
        if any(gap >= 0 and pool.store.keeps_all for gap, pool in zip(gaps, pools)):
            break
        prefix = prefix_after(prefix, ids[start : start + PAGE])
        if all(gap < pool.store.first_needed(start + PAGE) for gap, pool in zip(gaps, pools)):
            best = number + 1, prefix
    count, prefix = best
    firsts = (min(pool.store.first_needed(count * PAGE), count) for pool in pools)
    return [[RELEASED] * first + table[first:count] for first, table in zip(firsts, tables)], prefix


def common_start(pools: list[PagePool], prefix: bytes, ids: list[int]) -> tuple[int, list[int]]:
    """How many of a page's `ids` every store has after `prefix`, and in which of its pages."""
    count = len(ids)
    while count:
        counts, pages = zip(*(pool.best_after(prefix, ids[:count]) for pool in pools))
        if min(counts) == count:
            return count, list(pages)
        count = min(counts)
    return 0, []
