import pytest
import torch
from torch import nn
from torch.export import Dim

import tensmith
from tensmith.frontend.aten.exported import decomposed
from tensmith.frontend.aten.tensors import array_of, tensor_of
from tensmith.frontend.aten.traced import import_traced
from tensmith.ops.small_recurrent import recurrent_steps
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


def test_a_transform_may_have_a_symbolic_length():
    def function(x):
        spectrum = torch.fft.rfft(x, norm="ortho")
        return torch.view_as_real(spectrum), torch.fft.irfft(spectrum, x.shape[1])

    assert_matches(function, *((torch.randn(2, n),) for n in (12, 7, 32)), dynamic=[{1: Dim.AUTO}])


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
    loaded = tensmith.compile(tmp_path / "saved.pt2")
    with loaded, pytest.raises(tensmith.InputError, match="% 2"):
        run(loaded, (torch.ones(2), torch.ones(5)))


def test_a_saved_program_is_opened_only_from_a_local_file_with_its_suffix(tmp_path):
    torch.export.save(export(torch.sin, (torch.ones(2),)), tmp_path / "saved.pt2")
    whole = (tmp_path / "saved.pt2").read_bytes()
    (tmp_path / "disguised.onnx").write_bytes(whole)
    (tmp_path / "cut.pt2").write_bytes(whole[: len(whole) // 2])
    torch.save({}, tmp_path / "weights.pt2")
    for name, message in (("cut", "not an archive"), ("absent", "cannot read"), ("weights", "cannot load")):
        with pytest.raises(tensmith.ModelError, match=message):
            tensmith.compile(tmp_path / f"{name}.pt2")
    for source in (tmp_path / "disguised.onnx", whole):
        with pytest.raises(tensmith.ModelError):
            tensmith.compile(source)
    with pytest.raises(tensmith.UnsupportedError, match="could run any code"):
        tensmith.compile("hf://owner/repo/saved.pt2")


@pytest.mark.filterwarnings("ignore:.*(_flat_weights|projections)")
def test_recurrent_layers_are_loops_that_match_eager():
    class Layers(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(3, 5, 2, batch_first=True, bidirectional=True, proj_size=2)
            self.gru, self.rnn = nn.GRU(3, 4), nn.RNN(3, 4, nonlinearity="relu", bias=False)
            self.plain = nn.LSTM(3, 5)

        def forward(self, x):
            return self.lstm(x), self.gru(x, x.new_ones(1, 3, 4)), self.rnn(x[0]), self.plain(x)

    torch.manual_seed(0)
    layers, x = Layers().eval(), torch.randn(2, 3, 3)
    nodes = import_traced(decomposed(export(layers, (x,))), {}).nodes
    assert sum("step" in node.bodies for node in nodes) == 5
    assert sum(node.op is recurrent_steps for node in nodes) == 2  # the small plain layers loop in a kernel
    assert_matches(layers, (x,))


def test_bad_indices_are_errors():
    def function(classes, rows, offsets, repeats):
        bags = nn.functional.embedding_bag(rows, torch.ones(4, 2), offsets)
        return nn.functional.one_hot(classes, 3), bags, torch.repeat_interleave(repeats, output_size=3)

    good = [torch.tensor(each) for each in ([2, 0], [3, 1, 1], [0, 2], [1, 2])]
    with tensmith.compile(export(function, tuple(good))) as model:
        torch.testing.assert_close(run(model, good), function(*good))
        for place, bad, message in (
            (0, [2, 3], "smaller than num_classes"),
            (1, [3, -1, 1], "index -1 is out of range"),
            (2, [1, 2], "must start at 0"),
            (2, [0, 4], "index 4 is out of range"),
            (3, [2, 2], "output_size"),
        ):
            with pytest.raises(tensmith.InputError, match=message):
                run(model, [*good[:place], torch.tensor(bad), *good[place + 1 :]])


def test_complex_inputs_and_outputs_have_their_parts_on_a_last_axis():
    z = torch.tensor([1 + 2j, -3j, 0.5])
    with tensmith.compile(export(lambda z: (z * z.conj().exp(), z.abs()), (z,))) as model:
        expected = [torch.view_as_real(z * z.conj().exp()), z.abs()]
        torch.testing.assert_close(run(model, [torch.view_as_real(z)]), expected)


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
        (lambda x: torch.linalg.inv(x.diag()), "linalg_inv_ex.*no converter"),
        (lambda x: torch.fft.fft(x).tan(), "tan.*complex"),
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
