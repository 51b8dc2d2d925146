"""What the emulator counts in a launch. Lines are those of the module's PTX text, from 1."""

import json
from dataclasses import dataclass


@dataclass(frozen=True)
class Site:
    """One instruction's totals. A request is one warp's execution of it, and a sector has 32 bytes."""

    line: int
    loops: list[int]  # the first line of each loop around it, the outermost first
    shared_requests: int
    bank_conflicts: int  # passes through shared memory beyond the fewest that the requests need
    read_sectors: int  # as if there were no cache
    read_bytes: int  # of those sectors, that the request wanted
    written_sectors: int
    written_bytes: int
    mmas: int


@dataclass(frozen=True)
class Launch:
    kernel: str
    device: int
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    fetched_bytes: int  # in whole sectors, each once for each block that reads it, as if L1 kept them all
    used_bytes: int  # of those, that the block read
    sites: list[Site]

    @property
    def blocks(self) -> int:
        return self.grid[0] * self.grid[1] * self.grid[2]

    @property
    def bank_conflicts(self) -> int:
        return sum(site.bank_conflicts for site in self.sites)

    def loop(self, line: int) -> list[Site]:
        return [site for site in self.sites if line in site.loops]

    def main_loop(self) -> list[Site]:
        """The outermost loop that uses shared memory most, with the loops in it. Empty if none uses it."""
        lines = {site.loops[0] for site in self.sites if site.loops and site.shared_requests}
        loops = map(self.loop, sorted(lines))
        return max(loops, key=lambda sites: sum(site.shared_requests for site in sites), default=[])


def read_launches(text: str) -> list[Launch]:
    launches = []
    for record in map(json.loads, text.splitlines()):
        record |= {"grid": tuple(record["grid"]), "block": tuple(record["block"])}
        launches.append(Launch(**record | {"sites": [Site(**site) for site in record["sites"]]}))
    return launches
