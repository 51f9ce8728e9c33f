"""Each op against the NumPy backend, at sizes that fill no vector, tile or page."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from forerun.backends.choice import open_backend
from forerun.backends.reference import ReferenceBackend
from forerun.graph import ops
from forerun.graph.backend import BackendOptions
from forerun.graph.batch import Batch, Limits
from forerun.graph.ops import Function, Rotation
from forerun.graph.program import trace
from forerun.runner import Runner
from tests.random_weights import random_weights

K_TYPES = "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"
TYPES = "F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", *K_TYPES
random = np.random.default_rng(0)


def floats(*shape):
    return random.normal(size=shape).astype(np.float32)


def matrix(name, outputs, inputs):
    data = random_weights(Type[name], outputs, inputs, random)
    values = gguf.dequantize(data, Type[name])
    fields = {"name": "w", "type": Type[name], "shape": values.shape, "data": data.reshape(-1)}
    return type("Tensor", (), fields | {"to_float": lambda _: values, "release": lambda _: None})()


def load(op, device=None, **options):
    """A function from the entries of a sequence, in steps of some lengths, to the op's rows."""
    program = trace(op)
    options = BackendOptions(n_ctx=640, **{"step_rows": 128, "key_type": "f32", "value_type": "f32"} | options)
    backend = open_backend(program, options, device) if device else ReferenceBackend(program, options)
    assert not device or backend.description.endswith("1/1 layers")
    runner = Runner(backend, Limits(program.vocab_size, program.embedding_width, 640), options.step_rows)

    def run(entries, *lengths):
        sequence, rows = runner.cache.start([]), []
        for part in np.split(entries, np.cumsum(lengths, dtype=int)):
            batch = Batch(runner.limits, len(part))
            batch.add(sequence, part, "all")
            rows.append(runner.decode(batch)[sequence])
            runner.cache.commit(sequence, len(part))
        return np.concatenate(rows)

    return run


def assert_matches(op, device, entries, *lengths, tolerance=2e-5, **options):
    """The steps' lengths change no bit."""
    run, expected = load(op, device, **options), load(op)(entries)
    whole = run(entries)
    np.testing.assert_allclose(whole, expected, atol=tolerance * np.abs(expected).max(), rtol=0)
    assert not lengths or run(entries, *lengths).tobytes() == whole.tobytes()


@pytest.mark.parametrize(("name", "tuning"), [*((name, "GPU") for name in TYPES), ("F16", "CPU"), ("Q4_K", "CPU")])
def test_products_and_lookups(tuned, name, tuning):
    inputs = 256 * 5 if name in K_TYPES else 32 * 37 + 11 * ("F" in name)
    weights = matrix(name, 83, inputs)
    product = ops.MatMul(ops.Embed(weights, 0.5), weights, floats(83))
    assert_matches(product, tuned(tuning), random.integers(83, size=90), *((1, 2, 3, 8, 19) if name == "Q4_K" else [1]))


def test_a_matrix_that_no_buffer_holds_and_outputs_in_pieces(device, monkeypatch):
    monkeypatch.setattr(device, "largest_buffer", 128 * 4 * 512)
    monkeypatch.setattr("forerun.backends.opencl.plan._OUTPUT_BYTES", 1)
    weights = matrix("F32", 300, 512)
    assert_matches(ops.MatMul(ops.Embed(weights), weights), device, random.integers(300, size=150), 3)


@pytest.mark.parametrize(("tuning", "most_items"), [("GPU", 4096), ("CPU", 4096), ("GPU", 12)])
def test_the_ops_of_single_rows(tuned, tuning, most_items):
    x, y, one = ops.Given(0, 45), ops.Given(45, 45), ops.Given(90, 1)
    functions = [
        Function(name, 0.7) for name in ["silu", "gelu", "exact_gelu", "relu", "sigmoid", "soft_cap", "clamp", "scale"]
    ]
    frequencies, square = np.abs(floats(6)), matrix("F32", 45, 45)
    results = [
        *(ops.Apply(x, function) for function in functions),
        ops.Gated(x, y, functions[0]),
        ops.Gated(one, y, functions[1]),
        ops.Gated(ops.Given(0, 5), y, functions[5]),
        ops.ScaleByPosition(x, 7, 0.3),
        x + ops.Constant(floats(45)) + ops.Scales(floats(45)) + ops.EmbedPositions(matrix("F32", 70, 45)),
        ops.Columns(x, 2, 4, 9),
        ops.Norm(x, floats(45), 1e-5),
        ops.Norm(x, floats(15), 0.1, centred=True, bias=floats(15)),
        ops.Rope(x, 15, Rotation(frequencies, interleaved=True, scale=1.1)),
        ops.Rope(x, 15, Rotation(frequencies, interleaved=False, parts=(0, 1, 2) * 2)),
        y + ops.MatMul(x, square),
        ops.Gated(ops.MatMul(x, square), ops.MatMul(x, square, floats(45)), functions[0]),
    ]
    assert_matches(ops.Join(results), tuned(tuning, most_items), floats(70, 91), 1)


def attention(heads, shared, size, **scoring):
    query, key, value = ops.Given(0, (heads + 2 * shared) * size).split(heads * size, shared * size, shared * size)
    return ops.Attention(query, ops.Cells(key, value, size), size**-0.5, **scoring)


@pytest.mark.parametrize("tuning", ["GPU", "CPU"])
@pytest.mark.parametrize(
    ("heads", "shared", "scoring"),
    [(3, 3, {}), (6, 2, {"window": 70, "cap": 2.0}), (19, 1, {"slopes": floats(19) ** 2, "sinks": floats(19)})],
)
def test_attention(tuned, tuning, heads, shared, scoring):
    op = attention(heads, shared, 20, **scoring)
    assert_matches(op, tuned(tuning), floats(600, (heads + 2 * shared) * 20), 1, 7, 57, 1, 100)


@pytest.mark.parametrize(("tuning", "keys", "values"), [("GPU", "q8_0", "f16"), ("CPU", "q8_0", "q8_0")])
def test_narrow_cells(tuned, tuning, keys, values):
    op, types = attention(2, 1, 40), {"key_type": keys, "value_type": values}
    assert_matches(op, tuned(tuning), floats(150, 160), 1, 70, tolerance=0.02, **types)
