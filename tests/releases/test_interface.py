"""A program that was written against a release keeps working."""

import abc
import enum

import click
import pytest

from tests.releases.interface import breaks, describe, describe_class, describe_command, read_listing
from tests.releases.samples import kept


@pytest.mark.parametrize("path", kept("interface.txt"))
def test_all_that_a_release_accepted_is_still_accepted(path):
    released = read_listing(path.read_text())
    targets = [name.removeprefix("target ") for name in released if name.startswith("target ")]
    if faults := breaks(released, describe(targets)):
        pytest.fail("\n".join([f"These changes break programs for {path.parent.name}:", *faults]), False)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("f(a, b=1)", "f(a, b=1, c=2, *, d=3)\ng(x)"),
        ("f(a)", "f(a=0)"),
        ("f(*, a, b=1)", "f(b=1.0, a=0)"),
        ("f(a, /)", "f(renamed)"),
        ("f(a=...)", "f(a=5)"),
        ("f(*values, **options)", "f(*renamed, extra=1, **others)"),
        ("E: class; is a Exception", "E: class; is a ValueError; is a Exception"),
    ],
)
def test_an_addition_breaks_nothing(old, new):
    assert breaks(read_listing(old), read_listing(new)) == []


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("f(a)", "g(a)", "f is gone"),
        ("f(a)", "f(b)", "f no longer takes 'a': it was (a), and is (b)"),
        ("f(a, b)", "f(b, a)", "f no longer takes 'a' as argument 1"),
        ("f(a, b=1)", "f(a, c=2, b=1)", "f no longer takes 'b' as argument 2"),
        ("f(a)", "f(*, a)", "f no longer takes 'a' as argument 1"),
        ("f(a)", "f(a, /)", "f no longer takes 'a'"),
        ("f(a)", "f(a, *, b)", "f now requires 'b'"),
        ("f(a=1)", "f(a)", "f now requires 'a'"),
        ("f(a=None)", "f(a='x: y')", "f has another default for 'a'"),
        ("f(**options)", "f(a=1)", "f no longer takes **options"),
        ("f(*values)", "f(first=0, *values)", "f gives the first of *values to 'first'"),
        ("C.size", "C.size(self)", "C.size was an attribute, and is (self)"),
        ("Mode.FAST = 1", "Mode.FAST = 2", "Mode.FAST was 1, and is 2"),
        ("E: class; is a Base", "E: class", "E has lost 'is a Base'"),
    ],
)
def test_a_breaking_change_is_named(old, new, fault):
    assert breaks(read_listing(old), read_listing(new))[0].startswith(fault)


def test_a_class_is_described_with_its_bases_and_every_kind_of_member():
    class Base(abc.ABC):
        @abc.abstractmethod
        def run(self, feeds, *, repeats=1): ...

    class Shape(Base):
        rank: int

        def __init__(self, sizes=()):
            self.sizes, self._hidden = sizes, None

        @property
        def size(self): ...

        def __len__(self): ...

    assert describe_class("Shape", Shape, {Base: "m.Base"}) == {
        "Shape": ": class; is a m.Base",
        "Shape.__abstractmethods__": " = ['run']",
        "Shape.__init__": "(sizes=())",
        "Shape.__len__": "",
        "Shape.rank": "",
        "Shape.run": "(self, feeds, *, repeats=1)",
        "Shape.size": "",
        "Shape.sizes": "",
    }
    assert describe_class("Mode", enum.Enum("Mode", ["FAST"]), {})["Mode.FAST"] == " = 1"


def test_a_command_may_gain_options_but_neither_require_nor_lose_one():
    def command(*options):
        return describe_command("$ run", click.Command("run", params=[click.Argument(["model"]), *options]))

    old = command(seconds := click.Option(["--seconds", "-s"], default=2))
    assert breaks(old, command(seconds, click.Option(["--json"], is_flag=True))) == []
    assert "requires 'key'" in breaks(old, command(seconds, click.Option(["--key"], required=True)))[0]
    assert breaks(old, command(click.Option(["--seconds"], default=3))) == [
        "$ run --seconds has lost 'default 2'",
        "$ run -s is gone",
    ]
