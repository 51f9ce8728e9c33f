import numpy as np
import pytest

from forerun.formats.gguf import GGUFFile
from forerun.quantize.importance_files import read_importance
from tests.checkpoints import TEXT


@pytest.fixture
def text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text(TEXT * 4)
    return tmp_path / "text"


def assert_same_means(model, ours, theirs, tolerance):
    shapes = {name: tensor.shape for name, tensor in GGUFFile(model).tensors.items()}
    ours, theirs = (read_importance(path).for_model(shapes) for path in (ours, theirs))
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=tolerance, err_msg=name)


@pytest.mark.parametrize(("family", "form"), [("llama", "gguf"), ("mixtral", "gguf"), ("mixtral", "dat")])
def test_the_matrix_is_llama_imatrixs(forerun, llama_cpp, tiny, text, family, form):
    model = tiny(family, "F32")
    options = f"-f text -c 32 -b 32 --chunks 3 --chunk 1 -t 1 -ctk f32 -ctv f32 -fa off --no-ppl --output-format {form}"
    llama_cpp("imatrix", "-m", model, "-o", "theirs", "--process-output", *options.split())
    assert forerun("imatrix", "-m", model, "-o", "ours", "--process-output", *options.split()).stdout == "ours\n"
    assert_same_means(model, text.with_name("ours"), text.with_name("theirs"), 1e-3)
    llama_cpp("quantize", "--imatrix", "ours", model, "out.gguf", "Q4_0")
    assert GGUFFile("out.gguf").metadata["quantize.imatrix.chunks_count"] == 3


def test_parts_add_up_to_the_whole(forerun, tiny, text):
    common = "imatrix", "-m", tiny(), "-f", text, "-c", 32
    forerun(*common, "--chunks", 4, "-o", "whole", "--save-frequency", 3, "-ofreq", 1)
    forerun(*common, "--chunks", 1, "--from-chunk", 3, "-o", "last", "--output-format", "dat")
    forerun(*common, "--chunks", 1, "--from-chunk", 3, "-o", "continued", "--in-file", "whole.at_3")
    forerun("imatrix", "--in-file", "whole.at_3,last", "-c", 32, "-o", "merged")
    for name in "continued", "merged":
        assert_same_means(tiny(), text.with_name(name), text.with_name("whole"), 1e-5)
        assert read_importance(text.with_name(name)).chunks == 4
    assert "output.weight" not in read_importance(text.with_name("whole")).tensors


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-m MODEL", "no text was given"),
        ("-f text", "no model was given"),
        ("-m MODEL -p ~~~", "has 3 tokens, but 512 are needed"),
        ("-m MODEL -f text -o text", "text is part of the input"),
        ("-m MODEL -f text -o MODEL", "is part of the input"),
        ("--in-file text", "text: it is not an importance matrix"),
        ("--in-file absent", "absent: there is no such file"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(forerun, tiny, text, words, message):
    done = forerun("imatrix", *(tiny() if word == "MODEL" else word for word in words.split()))
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert message in done.stderr
    assert list(text.parent.iterdir()) == [text]
