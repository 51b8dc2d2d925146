"""Where the host puts the sizes and addresses of a function with no control flow."""

from collections.abc import Mapping
from typing import Any

from tensmith.runtime.signature import Signature


class Straight:
    """The function's part of the manifest, in the form in which a run needs it."""

    def __init__(self, manifest: Mapping[str, Any], name: str, signature: Signature) -> None:
        entry = manifest["functions"][name]["straight"]
        self.signature = signature
        self.entry: int = entry["entry"]
        self.region: Mapping[str, Any] = manifest["regions"][entry["region"]]
        self.input_registers: list[int] = entry["input_registers"]
        registers = entry["output_registers"]
        olds = {new: old for new, old in entry.get("reusable", ()) if old in signature.donated}
        # Each output that updates a donated input: its position, the input's, and its register.
        self.updates = [(new, old, registers[new]) for new, old in sorted(olds.items())]
        self.updated = [*olds.values()]
        # Each other output: its register, its entry in the region, and its dtype.
        outputs = zip(registers, self.region["outputs"], (info.dtype for info in signature.outputs))
        self.fresh = [output for place, output in enumerate(outputs) if place not in olds]
