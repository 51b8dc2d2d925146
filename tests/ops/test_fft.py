import numpy as np

from tensmith.ops.fft import fft
from tests.compiler.harness import HOST_TARGETS, check, normal, tensor


def test_every_length_is_transformed_to_float64s_precision():
    x = tensor("x", 4, "n", 2, dtype="float64")
    cases = [[normal(4, n, 2, dtype=np.float64)] for n in (*range(35), 64, 257, 1024, 10007)]

    def oracle(a):
        spectra = np.fft.fft(a @ [1, 1j]) if a.size else a[..., 0]
        return np.stack([spectra.real, spectra.imag], -1)

    check([x], fft(x, bins=x.shape[1], sign=-1), oracle, cases, HOST_TARGETS[0], 1e-14)
