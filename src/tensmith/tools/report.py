"""What `compare` returns."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tensmith.base.errors import InputError, TensmithError
from tensmith.base.files import atomic_write
from tensmith.tools.differences import Difference

_MOST_NAMED = 6


@dataclass(frozen=True)
class Divergence:
    node: str
    op_type: str
    nodes: tuple[str, ...]  # those that ran from the reference's tensors, ending with `node`
    difference: Difference

    def __str__(self) -> str:
        lines = [f"The first node that diverges is {self.node!r} ({self.op_type})."]
        if others := self.nodes[:-1]:
            more = f" and {len(others) - _MOST_NAMED} earlier nodes" * (len(others) > _MOST_NAMED)
            named = ", ".join(map(repr, others[-_MOST_NAMED:]))
            lines.append(f"  It was run together with {named}{more}, so the fault may lie in any of them.")
        lines.append(f"  {self.difference}")
        lines += (
            f"    {list(x.index)}: {x.actual:.9g}, expected {x.expected:.9g}" for x in self.difference.worst
        )
        return "\n".join(lines)


@dataclass(frozen=True)
class Comparison:
    against: str
    outputs: tuple[Difference, ...]  # of the whole model
    divergence: Divergence | None
    failure: str | None = None  # the error that stopped the whole model, though the reference ran
    precision: str = "exact"
    _case: Mapping[str, bytes] = field(default_factory=dict, repr=False)

    @property
    def ok(self) -> bool:
        return self.divergence is None and self.failure is None and all(output.ok for output in self.outputs)

    @property
    def node(self) -> str | None:
        """The name of the first node that diverges."""
        return self.divergence.node if self.divergence else None

    def save_case(self, folder: str | os.PathLike[str]) -> None:
        """Write the nodes that diverge to `folder`, as model.onnx, inputs.npz and expected.npz."""
        if self.divergence is None:
            raise InputError("no node diverges, so there is no case to save")
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError) as error:
            raise TensmithError(f"cannot make the folder '{folder}': {error}") from None
        for name, contents in self._case.items():
            with atomic_write(Path(folder, name)) as file:
                file.write(contents)

    def json(self) -> str:
        facts = {
            "ok": self.ok,
            "against": self.against,
            "precision": self.precision,
            "outputs": [asdict(output) for output in self.outputs],
            "divergence": self.divergence and asdict(self.divergence),
            "failure": self.failure,
        }
        return json.dumps(_finite(facts), indent=2)

    def __str__(self) -> str:
        lines = [f"Against {self.against}:", *(f"  output {output}" for output in self.outputs)]
        lines += [f"  the model failed: {self.failure}"] * (self.failure is not None)
        if self.precision != "exact" and self.outputs:
            lines.append(f"What precision {self.precision!r} costs on these inputs, as a relative L2 error:")
            lines += (f"  output {each.tensor!r}: {each.relative_error:.2g}" for each in self.outputs)
        verdict = "No node diverges when given the reference's inputs."
        if not self.ok:
            verdict += " Small errors may be adding up, or the fault may need more of the model to show."
        return "\n".join([*lines, str(self.divergence or verdict)])


def _finite(facts: object) -> object:
    """JSON has no numbers for NaN and the infinities, so they become "nan", "inf" and "-inf"."""
    if isinstance(facts, dict):
        return {key: _finite(value) for key, value in facts.items()}
    if isinstance(facts, list | tuple):
        return list(map(_finite, facts))
    return str(facts) if isinstance(facts, float) and not math.isfinite(facts) else facts
