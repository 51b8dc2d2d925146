"""CUDA graphs of a straight function's launches, for sizes and addresses that come round again."""

from collections.abc import Callable
from contextlib import closing

from tensmith.base.resources import Resource
from tensmith.runtime.cuda.gpu import Gpu, call

_MOST_GRAPHS = 32
_MOST_SEEN = 256


class Graphs:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._seen: dict[bytes, None] = {}
        self._graphs: dict[bytes, tuple[object, Resource]] = {}  # the least recently used first

    def find(self, key: bytes, add_nodes: Callable[[int], None]) -> object | None:
        """None the first time, since building a graph costs more than the launches that it saves."""
        if key in self._graphs:
            self._graphs[key] = found = self._graphs.pop(key)
            return found[0]
        if key not in self._seen:
            if len(self._seen) == _MOST_SEEN:
                self._seen.clear()
            self._seen[key] = None
            return None
        del self._seen[key]
        if len(self._graphs) == _MOST_GRAPHS:
            self._graphs.pop(next(iter(self._graphs)))[1].close()
        graph = call("cuGraphCreate", 0)
        with closing(self._gpu.own("graphs", "cuGraphDestroy", graph)):
            add_nodes(int(graph))
            ready: object = call("cuGraphInstantiate", graph, 0)
        self._graphs[key] = ready, self._gpu.own("graphs", "cuGraphExecDestroy", ready)
        return ready

    def close(self) -> None:
        while self._graphs:
            self._graphs.popitem()[1][1].close()
