import numpy as np
import pytest

import tensmith
from tests.frontend.onnx.models import assert_same
from tests.frontend.onnx.operators.oracle import check, model_of


@pytest.mark.parametrize(
    ("declared", "lengths"),
    [("M", [1, 2, 7, 8, 15, 16, 17, 130, 4096, 4099]), (97, [97]), (262, [262]), (5000, [5000])],
)
def test_transforms_agree_with_numpy(declared, lengths):
    body = "y1 = DFT(z)  y2 = DFT<inverse=1>(z)  y3 = DFT<onesided=1>(x)"
    with tensmith.compile(model_of(20, f"float[2,{declared},2] z, float[2,{declared},1] x", body)) as model:
        for length in lengths:
            z = np.random.default_rng(0).normal(size=(2, length, 2)).astype(np.float32)
            signal = z.astype(float) @ [1, 1j]
            spectra = (np.fft.fft(signal), np.fft.ifft(signal), np.fft.rfft(signal.real))
            expected = [np.stack([each.real, each.imag], -1).astype(np.float32) for each in spectra]
            assert_same(model.run({"z": z, "x": z[..., :1]}), expected)


def test_short_time_transform():
    check(17, "float[N,M,1] x, float[4] w", "y = STFT(x, step, w)", "int64 step = {2}")
