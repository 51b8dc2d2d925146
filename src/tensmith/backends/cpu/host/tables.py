"""Writes what a library needs of an artifact's manifest as C."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, count
from string import Formatter

from tensmith.backends.cpu.host.sources import c_string, feature_list, macros
from tensmith.runtime.abi import DTYPE_NAMES, SLOT_BYTES
from tensmith.runtime.manifest import Manifest, Port


def dtype_constant(name: str) -> str:
    return f"TENSMITH_{name.upper()}"


def model_tables(manifest: Manifest) -> str:
    main, target = manifest.functions["main"], manifest.target
    inputs, outputs, straight = main.inputs or (), main.outputs or (), main.straight
    start = straight or main.procedure
    assert start is not None
    constants = {
        "TARGET_NAME": c_string(target.name),
        "TARGET_FEATURES": c_string(feature_list(target.features)),
        "TARGET_VECTOR_BYTES": target.vector_bytes,
        "VM_ENTRY": manifest.vm_entry,
        "INITIAL_REGISTERS": manifest.sections["registers"][1] // SLOT_BYTES,
        "MAX_ARGUMENTS": manifest.max_arguments,
        "IS_STRAIGHT": int(straight is not None),
        "ENTRY": start.entry,
        "PROCEDURE_POSITION": main.procedure.position if main.procedure and not straight else 0,
        "PORT_COUNT": len(inputs),
        "INPUT_COUNT": sum(entry.default is None for entry in inputs),
        "OUTPUT_COUNT": len(outputs),
        "MAX_RANK": max((len(entry.shape) for entry in (*inputs, *outputs)), default=0),
    }
    ports, results = _ports(manifest, inputs, outputs)
    failures = [call.failures for call in manifest.calls]
    tables: dict[str, Iterable[object]] = {
        "Port ports": ports,
        "Port results": results,
        "int64_t regions": (
            register for each in manifest.regions for register in (each.arena_register, each.scratch_register)
        ),
        "Check checks": (
            f"{{{_message(check.message)}, {_numbers(check.values)}}}" for check in manifest.checks
        ),
        "char *const failures": (_message(text) for texts in failures for text in texts),
        "int first_failures": accumulate(map(len, failures), initial=0),
        "char *const dtype_names": map(c_string, DTYPE_NAMES),
    }
    # C has no empty arrays, so each ends with a blank.
    return macros(constants) + "".join(
        f"static const {name}[] = {{{''.join(f'{item}, ' for item in items)}{{0}}}};\n"
        for name, items in tables.items()
    )


def _ports(
    manifest: Manifest, inputs: Sequence[Port], outputs: Sequence[Port]
) -> tuple[list[str], list[str]]:
    if (straight := manifest.functions["main"].straight) is None:
        return [*map(_port, inputs)], [*map(_port, outputs)]
    region = manifest.regions[straight.region]
    symbols = ([region.symbols.get(x, 0) if isinstance(x, str) else 0 for x in each.shape] for each in inputs)
    sizes = (output.shape_registers for output in region.outputs)
    ports = [*map(_port, inputs, straight.input_registers, symbols)]
    return ports, [*map(_port, outputs, straight.output_registers, sizes)]


def _port(entry: Port, address_register: int = 0, size_registers: Sequence[int] = ()) -> str:
    shape, default = entry.shape, entry.default if isinstance(entry.default, int) else -1
    sizes = _numbers(size if isinstance(size, int) else -1 for size in shape)
    names = "".join(f"{'NULL' if isinstance(size, int) else c_string(size)}, " for size in shape)
    info = (
        f"{{{c_string(entry.name)}, {dtype_constant(entry.dtype)}, {len(shape)}, {sizes}, "
        f"(const char *const[]){{{names}NULL}}}}"
    )
    return f"{{{info}, {default}, {address_register}, {_numbers(size_registers)}}}"


def _numbers(values: Iterable[int]) -> str:
    return f"(const int64_t[]){{{''.join(f'{value}, ' for value in values)}0}}"


def _message(template: str) -> str:
    """A template for `str.format`, in the form that library.c fills in."""
    text, positions = "", count()
    for literal, field, _, _ in Formatter().parse(template):
        text += literal.replace("%", "%%")
        if field is not None:
            place = {"value": 0, "limit": 1}.get(field, field) if field else next(positions)
            text += f"%{chr(ord('A') + int(place))}"
    return c_string(text)
