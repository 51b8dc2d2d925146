"""`torch.compile` on CUDA tensors.

A build of PyTorch with no CUDA cannot make those. So most of these tests trace with its fake tensors, and
run on `StandIn`s, which lend their values from the emulated GPU as a CUDA tensor would.
"""

import contextlib

import pytest
import torch
from torch._functorch import config
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import tensmith
from tensmith.dynamo.backend import compile_fx
from tensmith.dynamo.fallback import FallbackWarning
from tensmith.frontend.aten.tensors import array_of, tensor_of
from tensmith.runtime.cuda.tensors import GpuTensor
from tensmith.runtime.cuda.uploading import to_gpu
from tests import gpu_emulator

pytestmark = pytest.mark.cuda


@pytest.fixture
def stand_in(gpu, monkeypatch):
    ordinal, from_dlpack, to = torch.device(gpu).index, torch.from_dlpack, torch.Tensor.to

    class StandIn(torch.Tensor):
        def __dlpack_device__(self):
            return 2, ordinal

        def __dlpack__(self, **options):
            assert self.is_contiguous() and not self.requires_grad
            return to_gpu(array_of(self.as_subclass(torch.Tensor)), ordinal).__dlpack__(**options)

    def borrowed(x):
        return tensor_of(x.numpy()) if isinstance(x, GpuTensor) else from_dlpack(x)

    def moved(x, where, **options):
        return x.clone().as_subclass(StandIn) if str(where) == gpu else to(x, where, **options)

    def run(function, *arguments):
        # That check takes no subclass of `Tensor`.
        with monkeypatch.context() as patch, config.patch(check_custom_op_aliasing=False):
            patch.setattr(torch.cuda, "device", contextlib.nullcontext)
            patch.setattr(torch, "from_dlpack", borrowed)
            patch.setattr(torch.Tensor, "to", moved)
            return function(*(x.as_subclass(StandIn) if x.ndim else x for x in arguments))

    return run


def compiled_for(device, function, *arguments, **options):
    """As Dynamo would call the back end, if each argument but the scalars were on `device`."""
    with FakeTensorMode() as mode:
        places = [device if x.ndim else "cpu" for x in arguments]
        fakes = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=at)
            for x, at in zip(arguments, places)
        ]
        module = make_fx(function)(*fakes)
    for node in module.graph.nodes:
        node.meta["example_value"] = node.meta.get("val")
    with tracing(TracingContext(mode)):
        return compile_fx(module, fakes, options)


def layer(x, w, scale):
    return (x @ w.t()).relu() * scale, (x > 0).t(), x.bfloat16() + 1


def test_a_graph_runs_on_the_gpu_of_its_tensors(gpu, stand_in):
    arguments = torch.randn(7, 5).t(), torch.randn(3, 7), torch.tensor(2.0)
    function = compiled_for(gpu, layer, *arguments, fallback=False)
    with gpu_emulator.counting() as launches:
        results = stand_in(function, *arguments)
    assert {f"cuda:{launch.device}" for launch in launches} == {gpu}
    torch.testing.assert_close(
        [x.as_subclass(torch.Tensor) for x in results], [*layer(*arguments)], check_stride=True
    )


def test_an_operator_with_no_converter_runs_in_pytorch_between_regions(gpu, stand_in):
    def inverse(x):
        return [torch.ops.aten.linalg_inv_ex(x + 9 * torch.eye(3, device=x.device))[0] * 2]

    function = compiled_for(gpu, inverse, x := torch.rand(3, 3))
    with pytest.warns(FallbackWarning, match="linalg_inv_ex"):
        [result] = stand_in(function, x)
    torch.testing.assert_close(result.as_subclass(torch.Tensor), inverse(x)[0])


def test_a_copy_between_devices_is_never_compiled_away(gpu, stand_in):
    function = compiled_for(gpu, lambda x: [(x + 1).cpu()], x := torch.rand(3), fallback=False)
    with pytest.raises(
        tensmith.UnsupportedError, match=f"_to_copy.*on cpu, and the graph is compiled for {gpu}"
    ):
        stand_in(function, x)


def test_a_gpu_that_tensmith_cannot_use_is_left_to_pytorch(gpu):
    with (
        gpu_emulator.settings(architecture=75),
        pytest.warns(FallbackWarning, match="sm_80 .Ampere. or newer"),
    ):
        function = compiled_for(gpu, lambda x: [x + 1], x := torch.rand(3))
    torch.testing.assert_close(function(x)[0], x + 1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a real GPU, and PyTorch's CUDA build")
@pytest.mark.parametrize("check", ["contents", "version"])
def test_real_cuda_tensors_on_a_side_stream_with_gradients(check):
    module = torch.nn.Sequential(torch.nn.Linear(40, 24), torch.nn.GELU(), torch.nn.LayerNorm(24)).cuda()
    compiled = torch.compile(module, backend=compile_fx, options={"fallback": False, "check_weights": check})
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for rows in (3, 17, 0):
            x = torch.randn(rows, 40, device="cuda", requires_grad=True)
            with torch.no_grad():
                torch.testing.assert_close(compiled(x), module(x), rtol=1e-4, atol=1e-4)
            found, right = (torch.autograd.grad(each(x).sin().sum(), x) for each in (compiled, module))
            torch.testing.assert_close(found, right, rtol=1e-4, atol=1e-4)
