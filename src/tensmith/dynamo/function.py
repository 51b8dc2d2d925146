"""A functional ATen graph as a function of tensors, among which are its parameters and buffers.

Some of those are compiled in, and so packed. One that is later found changed becomes an ordinary input for
good, at the cost of one more compilation, and the others stay packed.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import map_arg

from tensmith.dynamo.checksums import Snapshot, checksum_model
from tensmith.dynamo.fallback import name_of, report
from tensmith.dynamo.gpu import GpuRegion, nodes_elsewhere
from tensmith.dynamo.nodes import is_item, value_of
from tensmith.dynamo.partition import Partition
from tensmith.dynamo.randomness import detach_draws
from tensmith.dynamo.region import Region
from tensmith.dynamo.settings import Settings
from tensmith.dynamo.stitching import stitched
from tensmith.dynamo.storage import rebase_strided_views
from tensmith.dynamo.subgraphs import Subgraph
from tensmith.dynamo.weights import needs_checksum, worth_packing

_MOST_VARIANTS = 64
_MOST_REPLACEMENTS = 3  # of one argument


@dataclass(frozen=True)
class _Variant:
    run: Callable[..., Any]
    packed: Sequence[int]  # the arguments' positions
    snapshot: Snapshot
    owners: dict[
        int, weakref.ref[Any]
    ]  # storages, by position: `swap_tensors` refuses a tensor with a weakref

    def dead(self) -> list[int]:
        return [place for place, owner in self.owners.items() if owner() is None]


class CompiledFunction:
    """Modules of one class share a graph, so there is a variant for each set of parameters."""

    def __init__(self, module: Any, weights: Collection[int], settings: Settings) -> None:
        """`weights` are the positions of the arguments that seldom change."""
        self._boxed_call = True  # PyTorch passes the arguments as one list
        self._module, self._settings = module, settings
        detach_draws(module.graph)
        rebase_strided_views(module.graph)
        self._inputs = module.graph.find_nodes(op="placeholder")
        chosen = worth_packing(module.graph, [self._inputs[place] for place in weights], settings)
        self._static = [place for place, node in enumerate(self._inputs) if node in chosen]
        self._summed = {place for place in self._static if needs_checksum(self._inputs[place], settings)}
        self._summer = checksum_model(settings.threads) if self._summed else None
        if self._summer:
            weakref.finalize(self, self._summer.close).atexit = False
        self._refused = nodes_elsewhere(module.graph, settings.device)
        self._reported: set[str] = set()
        self._variants: dict[tuple[int, ...], _Variant] = {}
        self._replacements: Counter[int] = Counter()
        self._lock = threading.Lock()

    def __call__(self, arguments: Sequence[Any]) -> Any:
        variant = self._variants.get(()) or self._variant(arguments)  # the first has nothing to check
        return variant.run(*arguments)

    def _variant(self, arguments: Sequence[Any]) -> _Variant:
        """One that is dropped is not closed, as another thread may be running it: its last user frees it."""
        with self._lock:
            variant = self._variants.get(self._key(arguments))
            if variant and not variant.dead():  # or the addresses were reused
                if not (changed := variant.snapshot.changed([arguments[place] for place in variant.packed])):
                    return variant
                unchanged = [place for nth, place in enumerate(variant.packed) if nth not in changed]
            else:
                unchanged = self._inherited(arguments)
                self._make_room()
            variant = self._compile(arguments, [place for place in unchanged if place in self._static])
            self._variants[self._key(arguments)] = variant
            return variant

    def _key(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        return tuple([arguments[place].data_ptr() for place in self._static])

    def _make_room(self) -> None:
        """Stop packing the arguments that keep being new tensors, or else every call might compile."""
        self._replacements.update({place for each in self._variants.values() for place in each.dead()})
        self._variants = {key: each for key, each in self._variants.items() if not each.dead()}
        steady = [place for place in self._static if self._replacements[place] < _MOST_REPLACEMENTS]
        if len(self._variants) >= _MOST_VARIANTS:
            steady = []
        if steady != self._static:
            self._static, self._variants = steady, {}

    def _inherited(self, arguments: Sequence[Any]) -> list[int]:
        """What to pack for new tensors. Those that took the place of dead ones may soon be replaced too."""
        for variant in self._variants.values():
            same = [
                place
                for place, owner in variant.owners.items()
                if owner() is arguments[place].untyped_storage()
            ]
            if same and variant.dead():
                return [place for place in same if place in variant.packed]
        return self._static

    def _compile(self, arguments: Sequence[Any], packed: Sequence[int]) -> _Variant:
        trusted = [nth for nth, place in enumerate(packed) if place not in self._summed]
        snapshot = Snapshot([arguments[place] for place in packed], self._summer, trusted)
        run = self._build({self._inputs[place].name: arguments[place] for place in packed})
        owners = {place: weakref.ref(arguments[place].untyped_storage()) for place in self._static}
        return _Variant(run, packed, snapshot, owners)

    def _build(self, weights: dict[str, Any]) -> Callable[..., Any]:
        """Each failure leaves more to PyTorch, until all the rest compiles."""
        graph, settings = self._module.graph, self._settings
        suspects: list[Any] = []

        def compile_region(subgraph: Subgraph) -> Region | GpuRegion:
            suspects[:] = subgraph.members
            own = {name: weights[name] for name in subgraph.operands if name in weights}
            traced = replace(subgraph.traced, weights=own)
            region = (
                Region(traced, settings.options, settings.threads, subgraph.updates)
                if settings.device == "cpu"
                else GpuRegion(traced, settings.options, settings.device)
            )
            suspects.clear()
            return region

        while True:
            partition = Partition(graph, self._refused)
            reasons = {name_of(node): reason for node, reason in partition.fallbacks.items()}
            if not settings.fallback:
                report(reasons, allowed=False)
            try:
                run = stitched(self._module, partition, compile_region)
            except Exception as error:
                compiled = [node for node, stage in partition.stages.items() if stage % 2]
                if not (settings.fallback and self._blame(suspects or compiled, error)):
                    raise
                suspects.clear()
                continue
            report({name: why for name, why in reasons.items() if name not in self._reported}, allowed=True)
            self._reported.update(reasons)
            return run

    def _blame(self, suspects: Sequence[Any], error: Exception) -> bool:
        """Refuse the node that the error names and those like it, or else all `suspects`. Was any new?"""
        nodes, name, count = self._module.graph.nodes, getattr(error, "node_name", None), len(self._refused)
        guilty = next((node for node in nodes if node.name == name), None)
        if guilty is not None and is_item(guilty):
            guilty = guilty.args[0]
        if guilty is None or guilty in self._refused:
            self._refused |= dict.fromkeys(suspects, f"its region did not compile: {error!r}")
        else:
            alike = (node for node in nodes if node.target is guilty.target and _form(node) == _form(guilty))
            self._refused |= dict.fromkeys(alike, str(error).partition("): ")[2])
        return len(self._refused) > count


def _form(node: Any) -> str:
    """Its arguments, with tensors by their types and shapes, and which of its results are used."""
    arguments = map_arg((node.args, node.kwargs), value_of)
    return repr((arguments, sorted(user.args[1] for user in node.users if is_item(user))))
