import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given
from hypothesis import strategies as st

from forerun.errors import ModelError
from forerun.formats.gguf import GGUFFile

MATRIX = np.linspace(-1, 1, 3 * 64, dtype=np.float32).reshape(3, 64)
STORED = [Type.F32, Type.F16, Type.BF16, Type.Q8_0, Type.Q4_1]


def write_model(path, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_uint32("count", 7)
    writer.add_float32("scale", 0.5)
    writer.add_bool("flag", True)
    writer.add_array("words", ["é", "", "b"])
    writer.add_array("numbers", [1, -2, 3])
    writer.add_array("nested", [[1], [2, 3]])
    for kind in STORED:
        writer.add_tensor(kind.name, gguf.quantize(MATRIX, kind), raw_dtype=kind)
    writer.add_tensor("integers", np.arange(8, dtype=np.int32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("gguf") / "model.gguf")


@pytest.fixture
def shards(tmp_path):
    write_model(tmp_path / "model.gguf", split_max_tensors=2)
    return sorted(tmp_path.iterdir())


def string(text):
    return struct.pack("<Q", len(text)) + text


def key(name, kind, value):
    return string(name) + struct.pack("<I", kind) + value


def tensor(name=b"t", extents=(32,), kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(extents)}QIQ", len(extents), *extents, kind, offset)


def file_bytes(keys=(), tensors=(), version=3):
    return b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys)) + b"".join([*keys, *tensors]) + bytes(512)


def test_metadata_has_python_types(model):
    file = GGUFFile(model)
    assert (file.architecture, file.paths) == ("llama", [model])
    assert (file.get("count", int), file.get("scale", float), file.get("flag", bool)) == (7, 0.5, True)
    assert file.get("words", list) == ["é", "", "b"]
    assert file.get("numbers", np.ndarray).tolist() == [1, -2, 3]
    assert [row.tolist() for row in file.get("nested", list)] == [[1], [2, 3]]
    assert repr(file.get("count", float)) == "7.0"
    assert file.get("absent", int, None) is None


@pytest.mark.parametrize(("name", "kind"), [("absent", int), ("flag", int), ("scale", int), ("numbers", list)])
def test_a_missing_or_mistyped_key_is_named(model, name, kind):
    with pytest.raises(ModelError, match=f"the key {name} "):
        GGUFFile(model).get(name, kind)


@pytest.mark.parametrize("kind", STORED)
def test_tensors_are_read_only_views_that_survive_release(model, kind):
    weights = GGUFFile(model).tensors[kind.name]
    weights.release()
    assert (weights.type, weights.shape, weights.data.flags.writeable) == (kind, (3, 64), False)
    assert weights.data.tobytes() == gguf.quantize(MATRIX, kind).tobytes()
    assert weights.to_float().dtype == np.float32
    np.testing.assert_allclose(weights.to_float(), MATRIX, atol=0.02)


def test_integer_tensors_convert_to_float(model):
    assert GGUFFile(model).tensors["integers"].to_float().tolist() == list(range(8))


def test_version_2_is_read(tmp_path):
    (path := tmp_path / "old.gguf").write_bytes(file_bytes(tensors=[tensor()], version=2))
    assert GGUFFile(path).tensors["t"].to_float().tolist() == [0] * 32


def test_a_tensor_without_dimensions_is_one_value(tmp_path):
    (path := tmp_path / "scalar.gguf").write_bytes(file_bytes(tensors=[tensor(extents=(), kind=Type.I8)]))
    assert GGUFFile(path).tensors["t"].to_float().tolist() == [0]


def test_an_empty_tensor_cannot_hide_absurd_axes(tmp_path):
    (path := tmp_path / "empty.gguf").write_bytes(file_bytes(tensors=[tensor(extents=(2**40, 2**40, 0))]))
    with pytest.raises(ModelError, match="absurdly large"):
        GGUFFile(path)


def test_shards_read_as_one_file(model, shards):
    whole, split = GGUFFile(model), GGUFFile(shards[0])
    assert split.paths == shards
    assert list(split.tensors) == list(whole.tensors)
    assert all(np.array_equal(split.tensors[name].data, each.data) for name, each in whole.tensors.items())


def test_a_later_shard_names_the_first(shards):
    with pytest.raises(ModelError, match=f"shard 2 of 3; give the first one, {shards[0].name}"):
        GGUFFile(shards[1])


def test_a_missing_shard_is_named(shards):
    shards[2].unlink()
    with pytest.raises(ModelError, match=f"{shards[2].name}: shard 3 of 3 is missing"):
        GGUFFile(shards[0])


def test_a_shard_in_the_wrong_place_is_refused(shards):
    shards[1].write_bytes(shards[2].read_bytes())
    with pytest.raises(ModelError, match="does not say that it is shard 2"):
        GGUFFile(shards[0])


def test_a_renamed_first_shard_is_told_its_name(shards):
    with pytest.raises(ModelError, match="must be named NAME-00001-of-00003"):
        GGUFFile(shards[0].rename(shards[0].with_name("model.gguf")))


def test_what_is_not_a_file_is_refused(tmp_path):
    with pytest.raises(ModelError, match="is a folder"):
        GGUFFile(tmp_path)
    with pytest.raises(ModelError, match="No such file"):
        GGUFFile(tmp_path / "absent.gguf")


BAD_FILES = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
    "web page": b"\n<!DOCTYPE html><html></html>",
    "old GGML format": b"tjgg" + bytes(40),
    "starts with b'hello'": b"hello",
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 0, 0),
    "version 1 is": file_bytes(version=1),
    "version 4 is": file_bytes(version=4),
    "no room for .* tensors": b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0),
    "no room for .* metadata keys": b"GGUF" + struct.pack("<IQQ", 3, 0, 1 << 60),
    "no room for .* strings": file_bytes([key(b"k", 9, struct.pack("<IQ", 8, 1 << 40))]),
    "no room for .* numbers": file_bytes([key(b"k", 9, struct.pack("<IQ", 6, 1 << 63))]),
    "string runs past": file_bytes([key(b"k", 8, b"\xff" * 8)]),
    "nested more than": file_bytes([key(b"k", 9, struct.pack("<IQ", 9, 1) * 2000)]),
    "unknown value type 77": file_bytes([key(b"k", 77, b"")]),
    "key 'k' appears twice": file_bytes([key(b"k", 0, b"\1")] * 2),
    "alignment is 0": file_bytes([key(b"general.alignment", 4, bytes(4))]),
    "alignment is 24": file_bytes([key(b"general.alignment", 0, b"\x18")]),
    "tensor 't' appears twice": file_bytes(tensors=[tensor(), tensor(offset=128)]),
    "5 dimensions": file_bytes(tensors=[tensor(extents=(1,) * 5)]),
    "absurdly large": file_bytes(tensors=[tensor(extents=(1 << 32, 1 << 32))]),
    "unknown tensor type 999": file_bytes(tensors=[tensor(kind=999)]),
    "row length 16 is not a multiple of 32": file_bytes(tensors=[tensor(extents=(16, 2), kind=Type.Q8_0)]),
    "offset 4": file_bytes(tensors=[tensor(offset=4)]),
    "overlaps": file_bytes(tensors=[tensor(), tensor(b"u", offset=32)]),
    "cut short: its tensors need": file_bytes(tensors=[tensor(extents=(1000,))]),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_gets_one_line_with_the_cause(tmp_path, cause):
    (path := tmp_path / "bad.gguf").write_bytes(BAD_FILES[cause])
    with pytest.raises(ModelError, match=rf"\A.*bad\.gguf: .*{cause}.*\Z"):
        GGUFFile(path)


def test_a_file_cut_anywhere_says_so(model, tmp_path):
    data = model.read_bytes()
    for length in range(1, len(data), 5):
        (path := tmp_path / f"{length}.gguf").write_bytes(data[:length])
        with pytest.raises(ModelError, match="cut short"):
            GGUFFile(path)


@given(position=st.integers(0, 500), damage=st.binary(min_size=1, max_size=8))
def test_a_damaged_header_is_refused_or_stays_inside_the_file(model, tmp_path_factory, position, damage):
    data = bytearray(model.read_bytes())
    data[position : position + len(damage)] = damage
    (path := tmp_path_factory.mktemp("damaged") / "model.gguf").write_bytes(data)
    try:
        tensors = GGUFFile(path).tensors.values()
    except ModelError:
        return
    for each in tensors:
        block, size = gguf.GGML_QUANT_SIZES[each.type]
        assert each.data.size * block == np.prod(each.shape) * size
