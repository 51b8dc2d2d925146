"""Seeded random programs of views, writes in place and graph breaks, as Python source for Dynamo to trace."""

import random

import torch

STEPS = 10


def inputs(seed):
    """Two that are apart, with their own layouts, and in some programs a third that overlaps the first."""
    choices = random.Random(seed)
    first, second = (torch.arange(24.0).reshape(4, 6) * scale - 5 for scale in (1, -2))
    layouts = [second, second.t(), second[1:, ::2], second.view(2, 3, 4).permute(2, 0, 1)]
    return [first, choices.choice(layouts), *[first[1:3]] * (choices.random() < 0.25)]


def source(seed):
    """Each step is tried in eager mode as it is written, and left out if that refuses it."""
    choices = random.Random(seed)
    names = [f"x{number}" for number in range(len(inputs(seed)))]
    header, lines = f"def program({', '.join(names)}):", []
    while len(lines) < STEPS:
        values = dict(zip(names, _function(header, lines, names)(*inputs(seed))))
        name = choices.choice([choices.choice(names), names[-1]])
        kind = choices.choices([_view, _computation, _write, _break], [5, 3, 4, 1])[0]
        line, new = kind(choices, name, values), [f"x{len(names)}"] * (kind in (_view, _computation))
        line = f"{new[0]} = {line}" if new else line
        try:
            results = _function(header, [*lines, line], names + new)(*inputs(seed))
        except (RuntimeError, IndexError):
            continue
        if all(0 < x.numel() < 200 for x in results):
            lines.append(line)
            names += new
    return _text(header, lines, choices.sample(names, min(len(names), 4)))


def load(text):
    scope = {"torch": torch}
    exec(compile(text, "<program>", "exec"), scope)
    return scope["program"]


def _text(header, lines, results):
    return "\n    ".join([header, *lines, f"return [{', '.join(results)}]"])


def _function(header, lines, results):
    return load(_text(header, lines, results))


def _view(choices, name, values):
    x = values[name]
    axis, other = (choices.randrange(max(x.ndim, 1)) for _ in range(2))
    size = x.shape[axis] if x.ndim else 1
    start = choices.randrange(size)
    return name + choices.choice(
        [
            f".transpose({axis}, {other})",
            f".select({axis}, {start})",
            f".narrow({axis}, {start}, {choices.randint(1, size - start)})",
            f"[..., {choices.randrange(2)}::2]",
            f".unsqueeze({axis})",
            ".view(-1)",
            ".reshape(2, -1)",
            f".diagonal({choices.randint(-1, 1)})",
            f".unfold({axis}, 2, 2)",
            f".chunk(2, {axis})[-1]",
            f".unbind({axis})[{start}]",
            ".detach()",
            ".contiguous()",
        ]
    )


def _operand(choices, name, values):
    """A number, or another tensor of the same shape."""
    return choices.choice([*(x for x in values if x != name and values[x].shape == values[name].shape), "3"])


def _computation(choices, name, values):
    return choices.choice(
        [
            f"{name} + {_operand(choices, name, values)}",
            f"{name} * 2",
            f"{name}.clone()",
            f"{name}.relu()",
            f"{name}.sum(0, keepdim=True)",
            f"{name}.cumsum(-1)",
            f"{name}.flip(0)",
            f"torch.cat([{name}, {name}])",
            f"torch.where({name} > 0, {name}, 1)",
            f"({name} - 1).as_strided((2, 2), (1, 2), 1)",
            f"({name} + 1).expand(2, *{name}.shape).sum(0)",
        ]
    )


def _write(choices, name, values):
    other = _operand(choices, name, values)
    if other != "3":  # eager mode's answer is undefined where the two sides overlap
        other += ".clone()"
    return choices.choice(
        [
            f"{name}.add_({other})",
            f"{name}.mul_(-2)",
            f"{name}[...] = {other}",
            f"{name}[0] = 7",
            f"{name}.clamp_(-4, 9)",
            f"{name}.masked_fill_({name} > 2, 1)",
            f"{name}[torch.tensor([0])] += 1",
        ]
    )


def _break(choices, name, values):
    return choices.choice(["torch._dynamo.graph_break()", f"if {name}.sum() > 0: {name}.sub_(1)"])


def observe(function, seed):
    """All that a caller can see: values, layouts, and which tensors share memory."""
    given = inputs(seed)
    tensors = [*given, *function(*given)]
    storages = [x.untyped_storage().data_ptr() for x in tensors]
    return [
        (
            x.tolist(),
            [s for s, n in zip(x.stride(), x.shape) if n > 1],
            x.storage_offset(),
            storages.index(own),
        )
        for x, own in zip(tensors, storages)
    ]
