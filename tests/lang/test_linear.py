import numpy as np
import pytest

from tensmith import ModelError, lang

CODES = np.uint8([[0x90] * 8 + [0x7F] * 8, [0x88] * 16])
SCALES = np.float16([[0.5, 2], [1, 1]])
WEIGHT = np.float32([[-4, 0.5] * 8 + [14, -2] * 8, [0] * 32])


@pytest.mark.parametrize("kind", ["debug", "vm"])
def test_codes_fill_a_byte_from_its_low_end(kind):
    x, rows = lang.var("x", ("n", 30)), np.arange(90, dtype=np.float32).reshape(3, 30)
    results = (
        lang.dequantize_blocks(CODES, SCALES, bits=4),
        lang.linear(x, CODES, SCALES, bits=4),
        lang.linear(x, CODES, SCALES, np.uint8([[8, 8], [7, 7]]), bits=4),
        lang.linear(x, WEIGHT[:, :30].astype(np.float16)),
    )
    with lang.create_executor(kind) as executor:
        weight, plain, shifted, halves = (each.numpy() for each in executor.evaluate(results, {x: rows}))
    np.testing.assert_array_equal(weight, WEIGHT)
    np.testing.assert_array_equal(plain, rows @ WEIGHT[:, :30].T)
    np.testing.assert_array_equal(shifted[:, 1], rows.sum(1))
    np.testing.assert_array_equal(halves, plain)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((CODES,), {}, "no scales cannot be uint8"),
        ((CODES, SCALES), {"bits": 3}, "bits must be one of"),
        ((CODES, SCALES), {"bits": 8}, "lengths of the rows"),
        ((CODES, SCALES[:1]), {"bits": 4}, "counts of rows or blocks"),
        ((CODES, np.ones((2, 5), np.float32)), {"bits": 4}, "32 codes cannot be split into 5 blocks"),
        ((CODES, SCALES, np.ones(2, np.uint8)), {"bits": 4}, "zero points differ in rank"),
        ((WEIGHT, SCALES), {}, "rows of uint8"),
        ((WEIGHT, None, SCALES), {}, "zero points need scales"),
    ],
)
def test_a_malformed_weight_is_refused(arguments, options, message):
    with pytest.raises(ModelError, match=message):
        lang.linear(lang.var("x", (3, 32)), *arguments, **options)
