"""A step gives any of a program's named outputs, and several at once."""

import numpy as np
import pytest

from forerun import models
from forerun.backends.cpu import CpuBackend
from forerun.backends.reference import ReferenceBackend
from forerun.formats.gguf import GGUFFile
from forerun.graph import ops
from forerun.graph.backend import BackendOptions
from forerun.graph.batch import Batch, Limits
from forerun.graph.program import HIDDEN, LOGITS, trace
from forerun.runner import Runner

OPTIONS = BackendOptions(512, key_type="f32", value_type="f32")


def with_more_outputs(model):
    """A product of the first layer that would be fused away, and a second head that shares the first one's input."""
    program = models.load(GGUFFile(model)).program()
    logits, hidden = program.outputs[LOGITS], program.outputs[HIDDEN]
    early = next(op for op in program.ops if isinstance(op, ops.MatMul) and "ffn_down" in op.weight.name)
    return trace(logits, hidden, early=early, twin=ops.MatMul(hidden, logits.weight))


def evaluate(backend, names):
    runner = Runner(backend, Limits(320, 64, 512), 40)
    first, second, batch = runner.cache.start(), runner.cache.start(), Batch(runner.limits, 512)
    batch.add(first, list(range(5, 100)), 70)
    batch.add(second, [7, 8, 9])
    return {name: np.concatenate([rows[first], rows[second]]) for name, rows in runner.run(batch, names).items()}


def check_outputs(backend, program):
    together = evaluate(backend, list(program.outputs))
    for name, expected in evaluate(ReferenceBackend(program, OPTIONS), list(program.outputs)).items():
        assert together[name].shape == (71, program.output_width(name))
        np.testing.assert_allclose(together[name], expected, atol=1e-4 * np.abs(expected).max())
        assert evaluate(backend, [name])[name].tobytes() == together[name].tobytes()


@pytest.mark.parametrize("kind", [CpuBackend, ReferenceBackend])
def test_outputs_are_the_same_together_and_alone(tiny, kind):
    program = with_more_outputs(tiny(weights="F32"))
    assert set(program.outputs) == {"early", "twin", HIDDEN, LOGITS}
    check_outputs(kind(program, OPTIONS), program)


def test_more_outputs_change_no_bit_of_the_logits(tiny):
    programs = models.load(GGUFFile(tiny())).program(), with_more_outputs(tiny())
    plain, extended = (evaluate(CpuBackend(program, OPTIONS), [LOGITS])[LOGITS] for program in programs)
    assert plain.tobytes() == extended.tobytes()
