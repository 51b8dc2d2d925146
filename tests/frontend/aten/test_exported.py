import pytest
import torch
from torch import nn
from torch.export import Dim

import tensmith
from tensmith.frontend.aten.tensors import array_of, tensor_of
from tests import test_docs
from tests.frontend.aten.eager import assert_matches, export, run


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_tensors_cross_with_no_copy(dtype):
    x = torch.ones(3, 4, dtype=dtype).t()
    back = tensor_of(array_of(x))
    assert (back.data_ptr(), back.dtype, back.stride()) == (x.data_ptr(), dtype, x.stride())


def test_sizes_may_be_derived_or_come_from_data():
    def function(x, count):
        kept = x[x > 0]
        halves = nn.functional.interpolate(x[None, None], scale_factor=0.5)
        chosen = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * len(x), (x,))
        return kept + count.item(), x.view(-1, 2)[1:] / x.shape[0] ** 0.5, halves, chosen

    samples = [(torch.arange(-2.0, n - 2), torch.tensor(count)) for n, count in ((8, 3), (12, -2))]
    assert_matches(function, *samples, dynamic=[{0: 2 * Dim("half", min=2)}, None])


def test_donated_caches_are_updated_in_place():
    def function(keys, values, new, positions):
        keys = keys.clone()
        keys[:, :, 2:4] = new.sin()
        return keys, values.index_copy(2, positions, new)

    sample = (torch.randn(2, 3, 7, 8), torch.randn(2, 3, 7, 8), torch.randn(2, 3, 2, 8), torch.tensor([5, 1]))
    program, expected = export(function, sample), function(*sample)
    names = program.graph_signature.user_inputs
    with tensmith.compile(program, donate=names[:2]) as model:
        outputs = model.run(dict(zip(names, sample)))
    assert [output.ctypes.data for output in outputs] == [cache.data_ptr() for cache in sample[:2]]
    torch.testing.assert_close(sample[:2], expected)


def test_what_the_export_assumed_is_checked(tmp_path):
    def function(x, y):
        return {"twice": x * 2, "branch": y + 1 if y.shape[0] % 2 == 0 else y}

    program = export(function, (torch.ones(3), torch.ones(4)), [{0: Dim("batch", max=9)}, {0: Dim.AUTO}])
    with tensmith.compile(program) as model:
        assert [info.name for info in model.outputs] == ["twice", "branch"]
        with pytest.raises(tensmith.InputError, match=r"batch is 10, but .* at most 9"):
            run(model, (torch.ones(10), torch.ones(4)))
    with tensmith.compile(program, shapes={"batch": 2}) as model:
        assert model.inputs[0].shape == (2,)
    torch.export.save(program, tmp_path / "saved.pt2")
    loaded = tensmith.compile(torch.export.load(tmp_path / "saved.pt2"))
    with loaded, pytest.raises(tensmith.InputError, match="% 2"):
        run(loaded, (torch.ones(2), torch.ones(5)))


def test_the_cache_misses_only_when_a_parameter_has_changed(empty_cache):
    layer, x = nn.Linear(4, 3), torch.ones(2, 4)
    program = export(layer, (x,))
    for step, entries in ((0, 1), (0, 1), (1, 2)):
        layer.weight.data[1, 2] += step
        with tensmith.compile(program) as model:
            torch.testing.assert_close(run(model, (x,)), [layer(x)])
        assert len(list(empty_cache.glob("*.tsm"))) == entries


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.special.airy_ai(x).igamma(x), "airy_ai.*igamma"),
        (lambda x: x.add_(1), "in place"),
        (nn.Dropout(), "eval"),
    ],
)
def test_refusals_name_the_cause(function, message):
    with pytest.raises(tensmith.UnsupportedError, match=message):
        tensmith.compile(export(function, (torch.ones(2),)))


def test_the_examples_in_the_docs_run(tmp_path, monkeypatch, capsys):
    test_docs.test_the_examples_run("pytorch.md", tmp_path, monkeypatch, capsys)
    torch.compiler.reset()
