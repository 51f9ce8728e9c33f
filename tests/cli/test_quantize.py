import errno
import os
import subprocess
import sys

import gguf
import numpy as np
import pytest

from forerun.convert import convert, writing
from forerun.convert.rewriting import copy_metadata, with_new_types
from forerun.convert.writing import Split, write_model
from forerun.formats.gguf import GGUFFile
from forerun.quantize.importance import ActivationStats, Importance
from forerun.quantize.importance_files import write_importance
from tests.edited_models import edited
from tests.weight_files import weight_file

UP = "blk.1.ffn_up.weight"


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return weight_file(tmp_path / "in.gguf")


def contents(path):
    return {name: (t.type, t.shape, t.data.tobytes()) for name, t in GGUFFile(path).tensors.items()}


def shards(source, path, split):
    file = GGUFFile(source)
    return write_model(copy_metadata(file, {}), path, with_new_types(file, {}), None, split)


def folder(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def test_converting_to_a_recipe_is_converting_and_then_quantising(forerun, tiny, tmp_path):
    exact = tiny(weights="F32", hidden_size=256)
    convert(exact.parent, tmp_path / "direct.gguf", "Q4_K_M")
    forerun("quantize", exact, tmp_path / "out.gguf", "Q4_K_M")
    assert {"Q4_K", "Q6_K"} < {kind.name for kind, *_ in contents(tmp_path / "out.gguf").values()}
    assert (tmp_path / "out.gguf").read_bytes() == (tmp_path / "direct.gguf").read_bytes()


@pytest.mark.parametrize("words", [["q4_k"], ["15"], ["Q4_K_M", "3"], ["ggml-model-Q4_K_M.gguf", "q4_k_m", "0"]])
def test_the_operands_are_read_as_llama_quantize_reads_them(forerun, source, words):
    made = source.with_name("ggml-model-Q4_K_M.gguf")
    assert made.samefile(forerun("quantize", source, *words).stdout.strip())
    assert GGUFFile(made).metadata["general.file_type"] == 15


def test_a_copy_keeps_every_key_and_tensor(forerun, source):
    writer = copy_metadata(GGUFFile(source), {})
    writer.add_custom_alignment(256)
    kinds = gguf.GGUFValueType
    for kind in set(kinds) - {kinds.ARRAY, kinds.STRING}:
        writer.add_key_value(f"one.{kind.name}", 1, kind)
        writer.add_key_value(f"none.{kind.name}", np.zeros(0, kind.name.lower()), kinds.ARRAY)
    writer.add_key_value("texts", ["", "\udcff", "é"], kinds.ARRAY)
    writer.add_key_value("nested", [np.int16([1, -2]), ["a"]], kinds.ARRAY)
    writer.add_key_value("empty", "", kinds.STRING)
    numbers = writing.PlannedTensor("ids", (2, 3), lambda _: np.ones((2, 12), np.uint8), gguf.GGMLQuantizationType.I32)
    [odd] = write_model(writer, source.with_name("odd.gguf"), [numbers, *with_new_types(GGUFFile(source), {})], None)
    fields = gguf.GGUFReader(odd).fields
    assert (fields["none.INT16"].types[0], fields["one.UINT64"].types) == (kinds.ARRAY, [kinds.UINT64])
    assert (GGUFFile(odd).value_types["none.INT16"], GGUFFile(odd).metadata["texts"][1]) == ("[INT16]", "\udcff")

    forerun("quantize", odd, "copy.gguf", "copy")
    assert source.with_name("copy.gguf").read_bytes() == odd.read_bytes()
    assert contents(odd).items() > contents(source).items()


def test_slabs_keep_each_expert_with_its_importance(forerun, tmp_path, monkeypatch):
    source, name = weight_file(tmp_path / "in.gguf", experts=3), "blk.0.ffn_up_exps.weight"
    sums = np.random.default_rng(0).lognormal(0, 2, (3, 256))
    write_importance(Importance(8, tensors={name: ActivationStats(sums, np.array([1.0, 0, 2]))}), tmp_path / "imatrix")

    def made(*options):
        forerun("quantize", *options, source, tmp_path / "out.gguf", "Q4_K_S")
        return GGUFFile(tmp_path / "out.gguf").tensors[name].to_float()

    guided = "--imatrix", tmp_path / "imatrix"
    plain, whole = made(), made(*guided)
    assert (whole == plain).all(axis=(1, 2)).tolist() == [False, True, False]  # the second was never chosen
    np.testing.assert_array_equal(made(*guided, "--exclude-weights", "ffn_up"), plain)
    monkeypatch.setattr(writing, "SLAB_VALUES", 1)
    np.testing.assert_array_equal(made(*guided, "--include-weights", "ffn_up"), whole)


@pytest.mark.parametrize(
    ("split", "counts"),
    [(Split(max_tensors=6), [6, 6, 4]), (Split(max_bytes=30_000, counts=(0,)), [0, 8, 8]), (Split(1), [1] * 16)],
)
def test_shards_are_read_joined_and_kept(forerun, llama_cpp, source, split, counts):
    paths = shards(source, source.with_name("a.gguf"), split)
    assert [len(gguf.GGUFReader(path).tensors) for path in paths] == counts
    llama_cpp("quantize", paths[0], "theirs.gguf", "Q8_0")
    forerun("quantize", paths[0], "joined.gguf", "Q8_0")
    kept = forerun("quantize", "--keep-split", paths[0], "b.gguf", "Q8_0").stdout.split()
    assert kept[-1] == f"b-{len(counts):05}-of-{len(counts):05}.gguf"
    assert [len(gguf.GGUFReader(path).tensors) for path in kept] == counts
    assert contents(kept[0]) == contents("joined.gguf") == contents("theirs.gguf")
    assert "split.count" not in GGUFFile("joined.gguf").metadata


@pytest.mark.parametrize("out", ["a-00002-of-00002.gguf", "soft", "hard", "--keep-split a.gguf"])
def test_the_input_is_never_overwritten(forerun, source, out):
    paths = shards(source, source.with_name("a.gguf"), Split(max_tensors=8))
    source.with_name("soft").symlink_to(paths[0])
    source.with_name("hard").hardlink_to(paths[1])
    before = folder(source.parent)
    assert "is part of the input" in forerun("quantize", *out.split()[:-1], paths[0], out.split()[-1], "Q8_0").stderr
    assert folder(source.parent) == before


def test_a_disk_that_fills_at_the_last_shard_keeps_the_earlier_output(forerun, source, monkeypatch):
    first = shards(source, source.with_name("a.gguf"), Split(max_tensors=8))[0]
    forerun("quantize", "--keep-split", first, "b.gguf", "Q8_0")
    before, synced = folder(source.parent), set()

    def fsync(descriptor):
        synced.add(os.fstat(descriptor).st_ino)
        if len(synced) == 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    assert "No space left" in forerun("quantize", "--keep-split", first, "b.gguf", "Q4_0").stderr
    assert folder(source.parent) == before


def test_a_kill_leaves_no_model(source):
    script = "import os, forerun.cli; os.fsync = lambda _: os._exit(9); forerun.cli.main()"
    assert subprocess.run([sys.executable, "-c", script, "quantize", source, "out.gguf", "Q8_0"]).returncode == 9
    assert list(source.parent.glob("*.gguf")) == [source]


def test_requantising_needs_its_flag(forerun, source):
    forerun("quantize", source, "q8.gguf", "Q8_0")
    assert "is Q8_0 already" in forerun("quantize", "q8.gguf", "out.gguf", "F32").stderr
    assert forerun("quantize", "q8.gguf", "same.gguf", "Q8_0").returncode == 0
    assert contents("same.gguf") == contents("q8.gguf")
    forerun("quantize", "--allow-requantize", "q8.gguf", "out.gguf", "F32")
    np.testing.assert_array_equal(*(GGUFFile(name).tensors[UP].to_float() for name in ("out.gguf", "q8.gguf")))


def test_a_dry_run_tells_the_size_and_writes_nothing(forerun, source):
    source.with_name("types").write_text("\ufeffffn_up=q5_k\r\nnothing=F16\r\n")
    done = forerun("quantize", "--dry-run", "--tensor-type-file", "types", source, "--pure", "Q5_K_S")
    assert f"{UP} F32 -> Q5_K" in " ".join(done.stdout.split())
    assert f"{(14 * 4 * 5.5 + 2 * 32) / 58:.2f} bits a weight" in done.stdout
    assert "nothing matches no tensor" in done.stderr
    assert list(source.parent.glob("*.gguf")) == [source]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("in.gguf out.gguf IQ1_S", "cannot make the type 'IQ1_S'; choose from F32"),
        ("in.gguf out.gguf Q8_0 many", "'many' is not a number of threads"),
        ("in.gguf absent/out.gguf Q8_0", "there is no folder absent"),
        ("in.gguf . Q8_0", "not a regular file"),
        ("absent.gguf Q8_0", "absent.gguf: No such file"),
        ("nan.gguf Q4_K_M", f"{UP} hold NaN"),
        ("--pure in.gguf COPY", "COPY changes no tensor"),
        ("--output-tensor-type f32 in.gguf COPY", "COPY changes no tensor"),
        ("--tensor-type (=q8_0 in.gguf Q8_0", "not a regular expression"),
        ("--tensor-type attn_q in.gguf Q8_0", "expected PATTERN=TYPE"),
        ("--output-tensor-type Q4_K_M in.gguf Q8_0", "cannot make the type 'Q4_K_M'"),
        ("--override-kv general.alignment=int:3 in.gguf Q8_0", "cannot be overridden"),
        ("--override-kv general.file_type=int:3 in.gguf Q8_0", "cannot be overridden"),
        (f"--override-kv x=int:{2**64} in.gguf Q8_0", "out of range"),
        ("--include-weights attn in.gguf Q8_0", "need --imatrix"),
        ("--imatrix in.gguf in.gguf Q8_0", "not an importance matrix"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(forerun, source, words, message):
    edited(source, source.with_name("nan.gguf"), tensors={UP: np.full((4, 256), np.nan)})
    before = folder(source.parent)
    done = forerun("quantize", *words.split())
    assert (bool(done.returncode), done.stderr.count("\n")) == (True, 1)
    assert message in done.stderr
    assert folder(source.parent) == before
