"""`run --image`, `run` with T5, and `embed`."""

import json

import numpy as np
import pytest

from forerun import LLM
from tests.vision_checkpoints import asking, picture

GREEDY = "--temp", 0, "-n", 8, "--no-display-prompt"
TEXTS = ["Hello there", "the little engine", "a"]


@pytest.fixture
def photo(tmp_path):
    picture(50, 30).save(tmp_path / "a, b.png")
    return tmp_path / "a, b.png"


def test_an_image_goes_first_or_at_the_marker(forerun, sighted, photo):
    llm, files = LLM(sighted()), ("-m", sighted() / "model.gguf", "--mmproj", sighted() / "mmproj.gguf")
    for prompt, parts in ("What?", (photo, "What?")), ("Is <__media__> it?", ("Is ", photo, " it?")):
        done = forerun("run", *files, "--image", photo, "-st", "-p", prompt, *GREEDY)
        assert done.stdout.strip() == llm.chat(asking(*parts), temperature=0, max_tokens=8).text.strip()
    raw = "<|im_start|>user\nIs <__media__> it?<|im_end|>\n<|im_start|>assistant\n"
    assert forerun("run", *files, "--image", photo, "-no-cnv", "-p", raw, *GREEDY).stdout == done.stdout + "\n"


def test_images_in_a_conversation(forerun, sighted, photo, typed):
    command = "run", "-m", sighted(), "--temp", 0, "-n", 40, "-cnv"
    typed(f"Hello\n/image absent.png\n/image {photo}\nWhat?\nAnd?\n")
    done = forerun(*command)
    assert (done.returncode, "absent.png: there is no file" in done.stderr) == (0, True)
    typed("Hello\nWhat?\nAnd?\n")
    assert forerun(*command).stdout.split("\n> ")[2] != done.stdout.split("\n> ")[4]
    typed("What?\n")
    assert forerun(*command[:5], "-n", 8, "-st", "--image", photo).stdout.endswith(
        forerun("run", "-m", sighted(), *GREEDY, "-st", "--image", photo, "-p", "What?").stdout
    )


def test_a_prompt_cache_with_an_image(forerun, sighted, photo, tmp_path):
    command = "run", "-m", sighted(), "--image", photo, "-st", "-p", "What?", *GREEDY
    outs = [forerun(*command, "--prompt-cache", tmp_path / "state") for _ in range(2)]
    assert outs[0].stdout == outs[1].stdout == forerun(*command).stdout
    assert " 1 tokens" in outs[1].stderr


def test_an_image_for_a_text_model(forerun, tiny, photo):
    done = forerun("run", "-m", tiny(), "--image", photo, "-p", "What?")
    assert (done.returncode, "takes no images" in done.stderr) == (1, True)


def test_t5_answers_one_prompt(forerun, encoder):
    expected = LLM(encoder("t5")).generate("the river", temperature=0, max_tokens=8).text
    assert forerun("run", "-m", encoder("t5"), "-p", "the river", *GREEDY).stdout.startswith(expected)
    assert "no conversation" in forerun("run", "-m", encoder("t5"), "-p", "a", "-i").stderr


def test_embed_reads_lines_and_writes_each_format(forerun, encoder, typed, tmp_path):
    expected, command = LLM(encoder()).embed(TEXTS), ("embed", "-m", encoder())
    (tmp_path / "texts").write_bytes(("\ufeff" + "\r\n \r\n".join(TEXTS) + "\r\n").encode())
    raw = forerun(*command, "-f", tmp_path / "texts").stdout
    assert np.array_equal(np.loadtxt(raw.splitlines(), np.float32), expected)
    (tmp_path / "texts").write_bytes("\r".join(TEXTS).encode())
    assert forerun(*command, "-f", tmp_path / "texts").stdout == raw
    typed("\n".join(TEXTS))
    assert np.array_equal(np.float32(json.loads(forerun(*command, "--embd-output-format", "array").stdout)), expected)
    done = forerun(*command, "-p", "|".join(TEXTS), "--embd-separator", "|", "--embd-output-format", "json+")
    reply = json.loads(done.stdout)
    assert np.array_equal(np.float32([entry["embedding"] for entry in reply["data"]]), expected)
    np.testing.assert_allclose(reply["cosineSimilarity"], expected @ expected.T, atol=1e-6)
    assert "input[1]: it has 602" in forerun(*command, "-p", "a\n" + "a " * 600).stderr
    assert "no text" in forerun(*command, "-p", "\n").stderr


def test_embed_ranks(forerun, encoder):
    command = "embed", "-m", encoder("bert-ranker"), "-p", "\n".join(TEXTS)
    scores = np.loadtxt(forerun(*command, "--query", "the river").stdout.splitlines(), np.float32)
    assert np.array_equal(scores, LLM(encoder("bert-ranker")).rerank("the river", TEXTS))
    assert "--query" in forerun(*command).stderr


def test_embedding_options_that_cannot_work(forerun, encoder):
    for command in "embed", "serve":
        assert "from -1 to 1024" in forerun(command, "-m", "absent.gguf", "--embd-normalize", "2000").stderr
    assert "takes a cross-encoder" in forerun("embed", "-m", encoder(), "-p", "a", "--pooling", "rank").stderr
