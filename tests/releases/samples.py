"""Finds the samples, which lie in a folder for each release."""

from pathlib import Path

import pytest

import tensmith

FOLDER = Path(__file__).parent
ARCHITECTURES = ("x86-64", "aarch64")


def kept(pattern):
    """Test parameters: the files of every release that match."""
    paths = sorted(FOLDER.glob(f"[0-9]*/{pattern}"))
    assert paths, f"no release has {pattern}"
    return [pytest.param(path, id=path.relative_to(FOLDER).as_posix()) for path in paths]


def artifact_bytes(case, folder, tuning=None):
    with tensmith.compile(case.source, tuning=tuning, **case.options) as model:
        model.save(folder / "model.tsm")
    return (folder / "model.tsm").read_bytes()
