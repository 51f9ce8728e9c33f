import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as WeightType

from forerun import _quantize
from forerun.errors import ModelError
from forerun.quantize import encoding
from forerun.quantize.encoding import FLOATS, TYPES, Rows, encode, encode_all

QUANTIZED = [kind.name for kind in TYPES if kind not in FLOATS]


def weights(rows=19):
    """Heavy tails, as trained weights have."""
    return (0.05 * np.random.default_rng(0).standard_t(6, (rows, 512))).astype(np.float32)


def restored(values, name, importance=None):
    data = encode(Rows("w", values, WeightType[name], importance))
    return gguf.dequantize(data.reshape(len(values), -1), WeightType[name])


@pytest.mark.parametrize("name", ["Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0"])
def test_the_plain_types_have_the_reference_bytes(name):
    values = weights(24) * np.logspace(-8, 4, 24, dtype=np.float32)[:, None]
    values[0], values[1], values[2] = 0, 3, np.resize([127, -127, 0.5, -0.5, 1.5, 2.5, 0.49999997, -64], 512)
    expected = gguf.quantize(values, WeightType[name])
    assert encode(Rows("w", values, WeightType[name])).tobytes() == expected.tobytes()


@pytest.mark.parametrize("source", [WeightType.F16, WeightType.BF16])
def test_every_sixteen_bit_float_is_read_exactly(source):
    bits = np.arange(1 << 16, dtype=np.uint16)
    wide = gguf.dequantize(bits.view(np.uint8), source)
    usable = np.abs(wide) <= 65504
    narrow, wide = (np.repeat(part[usable], 32).reshape(-1, 32) for part in (bits.view(FLOATS[source]), wide))
    for kind in WeightType.Q4_1, WeightType.F32:
        assert encode(Rows("w", narrow, kind)).tobytes() == encode(Rows("w", wide, kind)).tobytes()


@pytest.mark.parametrize("guided", [False, True])
def test_mxfp4_is_lossless_on_its_own_values(guided):
    random = np.random.default_rng(0)
    masks = np.repeat(np.arange(16, dtype=np.uint8) * 0x11, 253)[:, None]  # so that any level may be a block's largest
    data = random.integers(0, 256, (len(masks), 17), np.uint8) & masks
    data[:, 0] = np.tile(np.arange(253), 16)
    values = gguf.dequantize(data, WeightType.MXFP4)
    importance = random.random(32, np.float32) ** 8 if guided else None
    np.testing.assert_array_equal(restored(values, "MXFP4", importance), values)


@pytest.mark.parametrize("name", QUANTIZED)
def test_importance_lowers_the_error_where_it_is_high(name):
    values, importance = weights(), np.random.default_rng(1).lognormal(0, 2, 512).astype(np.float32)
    plain, guided = (((restored(values, name, i) - values) ** 2 * importance).sum() for i in (None, importance))
    assert guided < 0.95 * plain


@pytest.mark.parametrize("importance", [None, 0, 1e-40, 1, 3e38])
@pytest.mark.parametrize("name", QUANTIZED)
def test_degenerate_blocks_keep_their_values(name, importance):
    values = np.float32([0, 1e-42, 1e-20, 0.25, -0.25, 65504, -65504])[:, None].repeat(256, axis=1)
    values = np.concatenate([values, values * (np.arange(256) == 70), values * np.resize(np.float32([1, -1]), 256)])
    found = restored(values, name, None if importance is None else np.full(256, importance, np.float32))
    assert (np.abs(found - values) <= 0.26 * np.abs(values).max(axis=1, keepdims=True) + 1e-19).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
@pytest.mark.parametrize("name", ["F32", "Q8_0", "Q4_K", "MXFP4"])
def test_a_value_that_is_not_finite_is_refused(name, bad, dtype):
    values = weights().astype(dtype)
    values[-1, -1] = bad
    with pytest.raises(ModelError, match="for w hold NaN or infinity"):
        restored(values, name)


def test_a_value_beyond_the_scales_is_refused():
    with pytest.raises(ModelError, match="100000, which is too large for Q6_K"):
        restored(np.full((1, 256), -1e5, np.float32), "Q6_K")


@pytest.mark.parametrize("name", QUANTIZED)
def test_threads_and_pieces_do_not_change_the_bytes(name, monkeypatch):
    rows = Rows("w", weights(), WeightType[name], np.linspace(0, 1, 512, dtype=np.float32))
    monkeypatch.setattr(encoding, "_PIECE_VALUES", 1)
    assert b"".join(encode_all([rows, rows], threads=3)) == 2 * encode(rows).tobytes()


@pytest.mark.parametrize(
    ("source", "size", "kind", "columns", "out", "message"),
    [
        (0, 128, 8, 0, 33, "wrong size"),
        (0, 130, 8, 0, 34, "whole blocks"),
        (0, 128, 8, 31, 34, "whole blocks"),
        (0, 128, 8, 64, 34, "whole rows"),
        (8, 128, 8, 0, 34, "must be F32"),
        (0, 128, 99, 0, 34, "no encoder"),
    ],
)
def test_the_native_module_checks_its_sizes(source, size, kind, columns, out, message):
    with pytest.raises(ValueError, match=message):
        _quantize.encode(source, np.zeros(size, np.uint8), kind, np.ones(columns, np.float32), np.zeros(out, np.uint8))
