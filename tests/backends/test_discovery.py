"""A back end is one folder, which nothing outside it names."""

import pytest
from numpy.testing import assert_array_equal

import tensmith
from tensmith import UnsupportedError, backends
from tests.small_models import X, scaler

TARGETS = """
from dataclasses import replace
from tensmith.base.host import host_level
from tensmith.runtime.cpu import device as cpu

TARGETS = [replace(host_level(), name="toy", architecture="toy")]
LOADED = []

class ToyDevice(cpu.CpuDevice):
    def load(self, artifact, threads, stack):
        LOADED.append(artifact.manifest.target.name)
        return cpu._MappedCode(artifact, stack)

def device(target):
    return ToyDevice()
"""
BACKEND = """
from tensmith.backends.cpu.backend import CpuBackend
from tensmith.base.host import host_level
from tensmith.compiler.backend import Backend, CodeBuilder
from dataclasses import replace

class BACKEND(Backend):
    def passes(self): return []
    def patterns(self): return []
    def kernel(self, request): return CpuBackend(host_level()).kernel(replace(request, target=host_level()))
    def image(self, functions): return CpuBackend(host_level()).image(functions)
    def code(self): return ToyCode(self.target)

class ToyCode(CodeBuilder):
    def __init__(self, target): self.target = target
    def finish(self, contents, observer):
        with CpuBackend(host_level()).code() as builder:
            code = builder.finish(contents, observer)
        code.manifest.target = self.target
        return code
"""


def test_a_new_folder_compiles_and_runs_on_its_own_device(tmp_path, monkeypatch):
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy/targets.py").write_text(TARGETS)
    (tmp_path / "toy/backend.py").write_text(BACKEND)
    monkeypatch.setattr(backends, "__path__", [*backends.__path__, str(tmp_path)])
    with tensmith.compile(scaler(), target="toy") as model:
        model.save(tmp_path / "toy.tsm")
        assert_array_equal(model.run({"x": X}), [2 * X, -X])
        with pytest.raises(UnsupportedError, match="needs a CPU"):
            model.export_library(tmp_path / "libtoy.so")
    with tensmith.load(tmp_path / "toy.tsm") as model:
        assert_array_equal(model.run({"x": X}), [2 * X, -X])
    assert backends.toy.targets.LOADED == ["toy", "toy"]
