"""The types that the gguf package cannot dequantise."""

import subprocess
import sys

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from forerun.formats.gguf import GGUFFile
from forerun.formats.weight_types import BLOCK_SIZES, NewerType, dequantize
from tests.edited_models import edited
from tests.random_weights import random_weights, teach_gguf_newer_types
from tests.weight_files import weight_file

OURS = Type.Q1_0, *NewerType
UP = "blk.1.ffn_up.weight"
THEIR_DEQUANTIZER = """
import sys
sys.path.insert(0, sys.argv[1] + "/gguf-py")
import gguf, numpy as np
files = np.load(sys.argv[2])
np.savez(sys.argv[3], **{n: gguf.dequantize(files[n], gguf.GGMLQuantizationType(int(n))) for n in files})
"""


def test_any_bytes_have_the_values_that_llama_cpp_gives_them(llama_cpp_source, tmp_path):
    rng, paths = np.random.default_rng(0), (tmp_path / "bytes.npz", tmp_path / "values.npz")
    data = {kind: rng.integers(256, size=(2, 3, 512 * BLOCK_SIZES[kind][1]), dtype=np.uint8) for kind in OURS}
    np.savez(paths[0], **{str(kind.value): values for kind, values in data.items()})
    subprocess.run([sys.executable, "-c", THEIR_DEQUANTIZER, llama_cpp_source, *paths], check=True)
    with np.load(paths[1]) as theirs, np.errstate(all="ignore"):
        for kind in OURS:
            np.testing.assert_array_equal(dequantize(data[kind], kind), theirs[str(kind.value)], strict=True)


@pytest.mark.parametrize("kind", OURS, ids=lambda kind: kind.name)
def test_a_file_is_shown_copied_and_requantised(forerun, tmp_path, monkeypatch, kind):
    data, source = random_weights(kind, 4, 256, np.random.default_rng(1)), weight_file(tmp_path / "floats.gguf")
    with monkeypatch.context() as patch:
        teach_gguf_newer_types(patch)
        path = edited(source, tmp_path / "in.gguf", tensors={UP: (data, kind)})
    np.testing.assert_array_equal(GGUFFile(path).tensors[UP].to_float(slice(1, 3)), dequantize(data, kind)[1:3])
    assert kind.name in forerun("inspect", path).stdout

    forerun("quantize", path, tmp_path / "copy.gguf", "COPY")
    copy = GGUFFile(tmp_path / "copy.gguf").tensors[UP]
    assert (copy.type, copy.data.tobytes()) == (kind, data.tobytes())
    forerun("quantize", "--allow-requantize", path, tmp_path / "wide.gguf", "F32")
    wide = GGUFFile(tmp_path / "wide.gguf").tensors[UP]
    assert (wide.type, wide.data.tobytes()) == (Type.F32, dequantize(data, kind).tobytes())
