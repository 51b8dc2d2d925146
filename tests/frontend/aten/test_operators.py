"""Each family of operators is one program, since exporting costs more than compiling."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.frontend.aten.eager import assert_matches


def arithmetic(x, y, n, mask):
    edges = torch.tensor([0.0, -0.0, 1.0, -1.0, torch.inf, -torch.inf, torch.nan])
    return [
        (x + n, torch.sub(x, y, alpha=2), 1 - x, n / 2, n * 0.5, mask + mask, mask * 3, x.double() * 0.1),
        (n // -3, n % -3, x // 0.1, x.fmod(y), torch.div(n, 2, rounding_mode="trunc"), x.round(decimals=1)),
        (
            x**2,
            2**x,
            n**3,
            x.abs() ** 1.5,
            x.clamp(min=y),
            n.clamp(-1, 2),
            n.trunc(),
            n << 2,
            n >> 1,
            ~n,
            ~mask,
        ),
        (
            n > 0.5,
            x <= y,
            mask < (x > 0),
            x.logical_xor(n),
            x.where(mask, 2),
            x.to(torch.uint8) * 0,
            n.log2(),
        ),
        (edges.atan2(edges[:, None]), edges.sign(), edges.isinf(), edges.isnan(), x.copysign(y)),
        (
            F.gelu(x, approximate="tanh"),
            F.silu(x),
            F.elu(x, 2),
            F.softplus(x, 2, 1),
            F.hardswish(x),
            F.relu6(x),
        ),
        (x.half() * 1e5 / 1e5, x.bfloat16().sigmoid(), x.bfloat16() > 0.3),
    ]


def movement(x, y, n, mask):
    changed = x.clone()
    changed[1:, ::2] = y[1::2].sum()
    changed[0] += 1
    changed[:, -3:] *= 2
    return [
        (
            changed,
            x.t()[1:-1:2],
            x[-1],
            x[5:],
            x.flip(0),
            x.repeat(2, 1, 2),
            x.split([2, 3], 1),
            x.roll(2, 1),
        ),
        (torch.cat([x, n, torch.empty(0)]), x.diagonal(1), x.unfold(1, 2, 2), x.tril(), x.view(torch.int32)),
        (F.pad(x, (1, -1, 2, 0), value=3), F.pad(x, (2, 1), "reflect"), F.pad(x, (2, 1), "replicate")),
        (torch.arange(1, 2, 0.3), torch.full_like(n, 7), torch.eye(3), x.t().as_strided((2, 2), (3, 1), 1)),
    ]


def indexing(x, y, n, mask):
    rows, cube, places = n[0] % 3 - 1, x[:, :, None] * y, n % 5
    put, added = cube.clone(), x.clone()
    put[:, torch.tensor([0, -1]), torch.tensor([[1], [2]])] = y[:2]
    added[mask] = 1.0
    return [
        (
            cube[rows, :, rows],
            cube[:, rows, rows],
            x[mask],
            mask.nonzero(),
            put,
            added,
            F.embedding(places, y[:, None]),
        ),
        (x.gather(1, places), x.index_select(1, places[0]), x.index_put((rows,), y, accumulate=True)),
        (x.scatter(1, places[:, :1], 2.0), x.scatter_add(1, places[:2], x), x.masked_scatter(mask, cube)),
        [x.scatter_reduce(1, places, x, how, include_self=False) for how in ("mean", "amax")],
    ]


def reductions(x, y, n, mask):
    return [
        (
            x.sum(),
            mask.sum(1),
            n.prod(0),
            x.mean((0, 1), True),
            x.amin(1),
            x.max(),
            tuple(x.min(1)),
            x.argmax(),
        ),
        (
            mask.any(0),
            mask.all(),
            x.var(1),
            x.std(correction=0),
            x.norm(dim=1),
            x.logsumexp(1),
            x.sum().sum(0),
        ),
        (
            mask.cumsum(1),
            tuple(x.topk(2)),
            tuple(n.sort(dim=0, descending=True, stable=True)),
            torch.cdist(x, x, 1),
        ),
    ]


def layers(x, y, n, mask):
    q, attend = (x[:, :, None] * y).expand(2, -1, -1, -1), F.scaled_dot_product_attention
    return [
        (
            x @ y,
            F.linear(q, x, x[:, 0]),
            torch.addmm(y, x.t(), x, beta=2, alpha=3),
            torch.einsum("ij,kj->ik", x, x),
        ),
        (x.softmax(0), x.log_softmax(1), F.layer_norm(x, (5,), y), F.rms_norm(x, (5,)), F.group_norm(q, 3)),
        (F.instance_norm(q), F.batch_norm(x, y, y.abs()), attend(q, q, q, is_causal=True)),
        (
            attend(x, q[0, 0], q[0, 1], mask),
            attend(q, q[:, :1], q[:, :1], y[None], scale=0.3, enable_gqa=True),
        ),
    ]


@pytest.mark.parametrize("family", [arithmetic, movement, indexing, reductions, layers])
def test_operators_match_eager(family):
    torch.manual_seed(0)
    mask = torch.rand(3, 5) > 0.5
    mask[1] = False
    assert_matches(family, (torch.randn(3, 5), torch.randn(5), torch.randint(-9, 9, (3, 5)), mask))


def test_image_operators_match_eager():
    def images(x, w, grid):
        return [
            (F.conv2d(x, w, w[:, 0, 0, 0], 2, 1, groups=2), F.conv_transpose2d(x, w, None, 2, 1, 1)),
            (F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True), F.max_pool1d(x[0], 2)),
            (F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), F.avg_pool2d(x[0], 2, divisor_override=3)),
            (F.adaptive_avg_pool2d(x, (4, 3)), F.grid_sample(x, grid, align_corners=False)),
            (F.interpolate(x, scale_factor=1.7), F.interpolate(x, (4, 9), mode="nearest-exact")),
            (F.interpolate(x, scale_factor=1.5, mode="bilinear"), F.fold(F.unfold(x, 2), (6, 7), 2)),
            F.interpolate(x, (4, 9), mode="bicubic", align_corners=True),
            F.interpolate(x, (3, 4), mode="bilinear", antialias=True),
        ]

    torch.manual_seed(0)
    assert_matches(images, (torch.randn(1, 4, 6, 7), torch.randn(4, 2, 3, 3), torch.randn(1, 2, 3, 2)))


def test_a_transformer_layer_takes_any_batch_and_length():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    samples = [(torch.randn(*sizes, 16),) for sizes in ((2, 5), (1, 1), (3, 17))]
    assert_matches(layer, *samples, dynamic=[{0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}])


def test_gradients_of_images_match_eager():
    aten = torch.ops.aten

    def convolution(x, w, stride, transposed, groups):
        settings = ([stride] * 2, [1, 0], [1, 1], transposed, [0, 0], groups)
        y = aten.convolution(x, w, None, *settings)
        return aten.convolution_backward(y, x, w, y.shape[1:2], *settings, [True] * 3)

    def gradients(x, w):
        pooling = ([3, 2], [2, 2], [1, 0])
        peaks, places = aten.max_pool2d_with_indices(x, *pooling)
        corner = x[:, :, :4, :3]
        return [
            convolution(x, w, 2, False, 2),
            convolution(x, w[:, :1], 1, False, 4),
            convolution(x, w, 2, True, 1),
            aten.max_pool2d_with_indices_backward(peaks, x, *pooling, [1, 1], False, places),
            aten.avg_pool2d_backward(peaks, x, *pooling, False, False, None),
            aten._adaptive_avg_pool2d_backward(corner, x),
            aten.upsample_bilinear2d_backward(x, x.shape[2:], corner.shape, False),
            aten._native_batch_norm_legit_functional(x, x[0, :, 0, 0], None, *x[:, :, 1, 1], True, 0.1, 1e-5),
        ]

    torch.manual_seed(0)
    assert_matches(gradients, (torch.randn(2, 4, 6, 7) / 4, torch.randn(4, 2, 3, 3) / 4))


def test_gradients_of_attention_and_likelihood_match_eager():
    aten = torch.ops.aten

    def gradients(q, k, mask, target):
        settings, scores = {"attn_mask": mask, "scale": 0.4}, q[0, 0]
        results = aten._scaled_dot_product_flash_attention_for_cpu(q, k, -k, 0, True, **settings)
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
        likelihood = aten.nll_loss_backward(mask[0, 0], scores, target, scores[0], 1, 2, mask[0, 1])
        return results, backward(q.cos(), q, k, -k, *results, 0, True, **settings), likelihood

    torch.manual_seed(0)
    mask = torch.randn(3, 5)
    mask[1] = -torch.inf
    assert_matches(
        gradients, (torch.randn(2, 4, 3, 8), torch.randn(2, 2, 5, 8), mask, torch.tensor([7, 2, 0]))
    )


def test_the_fused_encoder_layer_matches_eager():
    def fused(x, padding, w, b):
        """As `nn.TransformerEncoderLayer` and `nn.MultiheadAttention` call them, which `export` avoids."""
        attention, square, row = (8, 2, w, b, w[:8], b[:8]), w[8:16], b[8:16]
        rest = (1e-5, row, b[16:], b[:8], row, square, row, w[16:], row)
        return [
            torch._transformer_encoder_layer_fwd(x, *attention, True, True, *rest),
            torch._transformer_encoder_layer_fwd(x, *attention, False, False, *rest, padding, 1),
            torch._native_multi_head_attention(x, x, x, *attention, padding, True, True, 1),
        ]

    torch.manual_seed(0)
    padding = torch.arange(5) >= torch.tensor([[5], [2], [0]])
    assert_matches(fused, (torch.randn(3, 5, 8), padding, torch.randn(24, 8) / 3, torch.randn(24)))


def test_selections_and_bags_match_eager_with_ties_and_nan():
    def selections(x, n, table):
        ragged = {"offsets": n[0, :3].cumsum(0) * 2, "padding_idx": 1}
        image = x.repeat(2, 1)[None]
        return [
            [tuple(each) for each in (x.median(1), x.nanmedian(1), x.cummax(1), n.cummin(0), n.mode(1))],
            (x.kthvalue(2).values, table.logcumsumexp(0), torch.histc(table, 4), x.fmax(x[0])),
            (torch.bucketize(x, table[:, 0].cumsum(0)[1:-1]), torch.searchsorted(n.cumsum(1), n, right=True)),
            F.adaptive_max_pool2d(image, (4, 2), return_indices=True),
            F.max_pool2d(image, 2, return_indices=True),
            (
                F.embedding_bag(n, table, mode="mean"),
                F.embedding_bag(n.flatten(), table, mode="max", **ragged),
            ),
            (n.unique(return_inverse=True), n[1].bincount(), x[0].unique_consecutive()),
            (
                x.diagonal_scatter(x[0, :2], 3),
                x.view(torch.uint8),
                n.int()[:, :4].contiguous().view(torch.int64),
            ),
            (
                (x * 2)[1:].as_strided((2, 2), (3, 1), 1),
                x.as_strided_scatter(table[:2, :2], (2, 2), (1, 4), 3),
            ),
        ]

    torch.manual_seed(0)
    x = torch.tensor([[1, 1, 0.5, 2, 1], [0, torch.nan, 3, torch.nan, -1], [2, 0.5, 2, 0.25, 2]])
    assert_matches(selections, (x, torch.tensor([[0, 0, 2, 1, 2], [3, 1, 1, 3, 0]]), torch.rand(6, 3)))


def test_sorted_rows_of_any_length_are_searched():
    samples = [(torch.arange(float(count)), torch.tensor([-1, 0, 2.5, 7, 99])) for count in (5, 8, 33)]
    assert_matches(torch.searchsorted, *samples, dynamic=[{0: torch.export.Dim("count")}, None])


def test_fourier_transforms_match_eager():
    def transforms(x):
        spectrum = torch.stft(x.flatten(), 16, window=torch.hann_window(16), return_complex=True)
        z = torch.fft.rfft2(x, norm="ortho")
        others = (torch.fft.ifft(z, 7) / (z[:, :1] + 2j), torch.polar(x, x).mean(0), z @ z.mH)
        return spectrum.abs(), torch.fft.irfft2(z * z[0], x.shape), [torch.view_as_real(y) for y in others]

    torch.manual_seed(0)
    assert_matches(transforms, (torch.randn(5, 12),))


def test_a_linspace_of_integers_truncates_its_ends():
    def spaces(end):
        return [torch.linspace(4.3, each, 50, dtype=torch.int64) for each in (end, -3.7)]

    assert_matches(spaces, (torch.tensor(0.9),))
