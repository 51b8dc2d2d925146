"""Describes the public interface as lines of text, and finds what one description breaks of another.

A line is a name, alone if it is an attribute, or else with one of three kinds of detail:

    tensmith.load(path, *, threads=None)                 parameters; `...` is a default that is no literal
    tensmith.ort.ExecutionMode.ORT_PARALLEL = 1          a value
    $ tensmith run --input: takes a value; repeatable    traits, to which a later release may add
"""

import ast
import dis
import enum
import importlib
import inspect
import re
import typing
from importlib.metadata import entry_points
from inspect import Parameter, Signature

import click
import numpy as np

import tensmith
from tensmith import te
from tensmith.distributed import ThreadSession, current_worker
from tests.releases.models import normal, parse

MODULES = [
    "tensmith",
    "tensmith.collectives",
    "tensmith.collectives.dsl",
    "tensmith.distributed",
    "tensmith.lang",
    "tensmith.llm",
    "tensmith.onnx_backend",
    "tensmith.ort",
    "tensmith.profiling",
    "tensmith.remote",
    "tensmith.te",
    "tensmith.threads",
]
OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
PROTOCOLS = """neg pos abs invert lt le gt ge bool int float len iter next contains getitem setitem call
    enter exit array dlpack dlpack_device"""
SPECIAL_METHODS = {f"__{side}{name}__" for name in OPERATORS.split() for side in ("", "r")}
SPECIAL_METHODS |= {f"__{name}__" for name in PROTOCOLS.split()}
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def command_line():
    """What the `tensmith` command runs."""
    return entry_points(group="console_scripts")["tensmith"].load()


def describe(targets):
    """`{name: detail}` for all that can be reached, documented or not, and those of `targets` that exist."""
    exported = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in map(importlib.import_module, MODULES)
        for name in module.__all__
    }
    classes = {value: name for name, value in exported.items() if inspect.isclass(value)}
    found = {}
    for name, value in exported.items():
        if inspect.isclass(value):
            found |= describe_class(name, value, classes)
        else:
            found[name] = _detail(value)
    found |= _describe_instances()
    found |= describe_command("$ tensmith", command_line())
    return found | {f"target {name}": "" for name in targets if _is_target(name)}


def describe_class(name, cls, public_names):
    bases = [
        public_names.get(base, base.__name__)
        for base in cls.__mro__[1:-1]
        if base in public_names or base.__module__ == "builtins"
    ]
    found = {name: ": " + "; ".join(["class", *(f"is a {base}" for base in bases)])}
    if issubclass(cls, enum.Enum):
        return found | {f"{name}.{key}": f" = {each.value!r}" for key, each in cls.__members__.items()}
    if not issubclass(cls, BaseException):
        found[f"{name}.__init__"] = _parameters(cls)
    if inspect.isabstract(cls):  # one more would break every subclass
        found[f"{name}.__abstractmethods__"] = f" = {sorted(cls.__abstractmethods__)}"
    for member in sorted(_members(cls)):
        value = getattr(cls, member, None)
        if member in SPECIAL_METHODS:
            found[f"{name}.{member}"] = _parameters(value) if member == "__call__" else ""
        elif not member.startswith("_"):
            found[f"{name}.{member}"] = _detail(value)
    return found


def _members(cls):
    """With the attributes that a constructor sets, since some classes need a device or a checkpoint."""
    for base in cls.__mro__:
        if base.__module__ != "builtins":
            yield from vars(base)
            yield from inspect.get_annotations(base)
            if inspect.isfunction(constructor := vars(base).get("__init__")):
                steps = dis.get_instructions(constructor)
                yield from (step.argval for step in steps if step.opname == "STORE_ATTR")


def _describe_instances():
    """What a class does not show: records that have no public name, defaults, and a worker's methods."""
    source = parse("g (float[4, 512] x) => (float[4, 16] y) { y = MatMul(x, w) }", w=normal(512, 16))
    feeds = {"x": normal(4, 512)}
    comparison = tensmith.compare(source, feeds, rtol=0, atol=0)  # which rounding alone exceeds
    try:
        tensmith.watch(source, {"x": np.full((4, 512), np.nan, np.float32)}, trap="nan")
    except tensmith.NonFiniteError as error:
        trapped = error
    with tensmith.compile(source) as model:
        report = model.profile(feeds, runs=1)
        records = {
            "tensmith.Model.inputs[0]": model.inputs[0],
            "tensmith.Model.outputs[0]": model.outputs[0],
            "tensmith.NonFiniteError": trapped,
            "tensmith.Comparison.divergence": comparison.divergence,
            "tensmith.Comparison.outputs[0]": comparison.outputs[0],
            "tensmith.Comparison.outputs[0].worst[0]": comparison.outputs[0].worst[0],
            "tensmith.profiling.Report.machine": report.machine,
            "tensmith.profiling.Comparison.changes[0]": report.compare(report).changes[0],
        }
    found = {}
    for name, record in records.items():
        found |= _attributes(name, record)
    for name in ("SessionOptions", "RunOptions"):
        options = getattr(importlib.import_module("tensmith.ort"), name)()
        found |= _attributes(f"tensmith.ort.{name}", options, with_values=True)
    with ThreadSession(1) as session:
        return found | session.call(_describe_worker).value()


def _describe_worker():
    return _attributes("tensmith.distributed.Worker", current_worker())


def _attributes(name, instance, with_values=False):
    members = [each for each in dir(instance) if not each.startswith("_") and not hasattr(Exception, each)]
    values = {f"{name}.{member}": getattr(instance, member) for member in members}
    return {
        key: f" = {_literal(value)!r}" if with_values and not callable(value) else _detail(value)
        for key, value in values.items()
    }


def _detail(value):
    return _parameters(value) if callable(value) else ""


def _parameters(function):
    parameters = []
    for each in inspect.signature(function).parameters.values():
        if typing.get_origin(each.annotation) is typing.Unpack:  # `**options`, whose names a type lists
            names = typing.get_args(each.annotation)[0].__annotations__
            parameters += [Parameter(name, Parameter.KEYWORD_ONLY, default=...) for name in names]
        else:
            default = each.empty if each.default is each.empty else _literal(each.default)
            parameters.append(Parameter(each.name, each.kind, default=default))
    return str(Signature(parameters)).replace("=Ellipsis", "=...")


def _literal(value):
    try:
        return ast.literal_eval(repr(value.value if isinstance(value, enum.Enum) else value))
    except (SyntaxError, ValueError):
        return ...


def describe_command(name, command):
    """Its own line has its arguments, and any option that it cannot do without."""
    found, needed = {name: ""}, []
    for parameter in command.params:
        facts = parameter.to_info_dict()
        if isinstance(parameter, click.Argument):
            default = Parameter.empty if parameter.required else None
            needed.append(Parameter(parameter.name, Parameter.POSITIONAL_ONLY, default=default))
            continue
        if parameter.required:
            needed.append(Parameter(parameter.name, Parameter.KEYWORD_ONLY))
        traits = ["flag" if parameter.is_flag else "takes a value", *["repeatable"] * parameter.multiple]
        if not parameter.is_flag and facts["default"] is not None:
            traits.append(f"default {facts['default']!r}")
        traits += [f"may be {choice}" for choice in facts["type"].get("choices", ())]
        for flag in (*parameter.opts, *parameter.secondary_opts):
            longest = max(parameter.opts, key=len)
            found[f"{name} {flag}"] = ": " + "; ".join(traits if flag[1] == "-" else [f"means {longest}"])
    found[name] = str(Signature(sorted(needed, key=lambda each: each.kind)))
    for word, inner in getattr(command, "commands", {}).items():
        found |= describe_command(f"{name} {word}", inner)
    return found


def _is_target(name):
    try:
        return bool(te.vector_lanes("int32", name))
    except tensmith.TensmithError:
        return False


def read_listing(text):
    lines = (line for line in text.splitlines() if line and not line.startswith("#"))
    return dict(re.fullmatch(r"(.+?)((?:\(| = |: ).*|)", line).groups() for line in lines)


def breaks(released, current):
    """A sentence for each way in which a program written against `released` could now fail."""
    return [
        f"{name} {fault}"
        for name, detail in released.items()
        for fault in (_faults(detail, current[name]) if name in current else ["is gone"])
    ]


def _faults(old, new):
    if old.startswith("(") and new.startswith("("):
        return [f"{fault}: it was {old}, and is {new}" for fault in _call_faults(_parse(old), _parse(new))]
    if old.startswith(": ") and new.startswith(": "):
        return [f"has lost '{trait}'" for trait in old[2:].split("; ") if trait not in new[2:].split("; ")]
    if old != new:
        return [f"was {old.strip(' :=') or 'an attribute'}, and is {new.strip(' :=') or 'an attribute'}"]
    return []


def _parse(parameters):
    return list(inspect.signature(eval(f"lambda {parameters[1:-1]}: None", {})).parameters.values())


def _call_faults(old, new):
    positional = [each for each in new if each.kind in POSITIONAL]
    by_keyword = {each.name: each for each in new if each.kind not in (*VARIADIC, Parameter.POSITIONAL_ONLY)}
    kept = set()
    for place, before in enumerate(old):
        if before.kind in VARIADIC:
            if all(each.kind != before.kind for each in new):
                yield f"no longer takes {before}"
            elif before.kind is Parameter.VAR_POSITIONAL and len(positional) > place:
                yield f"gives the first of {before} to '{positional[place].name}'"
            continue
        at_place = positional[place] if place < len(positional) else None
        # A caller never writes the name of `self`, or of a positional-only parameter.
        unnamed = before.kind is Parameter.POSITIONAL_ONLY or before.name == "self"
        after = at_place if unnamed else by_keyword.get(before.name)
        if after is None:
            yield f"no longer takes '{before.name}'"
            continue
        kept.add(after.name)
        if before.kind in POSITIONAL and after is not at_place:
            yield f"no longer takes '{before.name}' as argument {place + 1}"
        if before.default is not before.empty and after.default is after.empty:
            yield f"now requires '{before.name}'"
        elif before.default not in (before.empty, ..., after.default):
            yield f"has another default for '{before.name}'"
    for each in new:
        if each.name not in kept and each.kind not in VARIADIC and each.default is each.empty:
            yield f"now requires '{each.name}'"
