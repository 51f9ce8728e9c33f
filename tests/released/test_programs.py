"""The released docs' Python blocks and examples run unchanged."""

import re
import runpy
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import anthropic
import gguf
import httpx
import openai
import pytest

from forerun import LLM

PROGRAMS = Path(__file__).with_name("programs")
CURRENT_EXAMPLES = Path(__file__).parents[2] / "examples"
PLAIN, CHAT_MODEL = "models/plain.gguf", "HuggingFaceTB/SmolLM2-360M-Instruct"
EMBEDDER, RANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
RIVERS = [{"role": "user", "content": "Name three rivers."}]
# Each example's arguments, and what it must print.
EXAMPLES = {
    "continuations": ("--count 2 --max-tokens 4", r"(['\"]The best thing about winter is.+\n){2}"),
    "control_vector": ("--output happy.gguf --max-tokens 3", r"\+1\.5 .+\n\+0\.0 .+\n-1\.5 .+\n"),
    "infill": ("coder.gguf --file dog.txt --max-tokens 4", r"(?s)Our dog is called Biscuit\. .+ The end\."),
    "own_drafter": ("", r"(?s) Wednesday, Thursday.*\n[1-9]\d* of \d+ drafted tokens were right\n"),
    "own_loop": ("--max-tokens 2", r"(?s).*%.*The capital of France is Paris.*"),
    "passkey": ("--tokens 100 --width 64", r"The key is 27611\. .* says '27611'\.\n"),
    "retrieval": ("--folder . --question dog --top 1", r"(?s)\S+ \S+\.txt: .+\n.+"),
    "save_and_load": ("--document dog.txt --state s --question Who?", r"(?s).*\n\d+ tokens were loaded, and \d+ .*"),
    "structured_output": ("", r"Person\(name=.+, age=41, job=.+, city=.+\)\n"),
}


def run(name, **assumed):
    """Runs a block with the variables that its page assumes, and returns those that it ends with."""
    return runpy.run_path(str(PROGRAMS / "docs" / f"{name}.py"), {"LLM": LLM, **assumed})


def stand_in(name, model):
    """A name that exists on disk is never looked up online."""
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).symlink_to(Path(model).absolute())


@pytest.fixture
def llm():
    with LLM(PLAIN, threads=1) as llm:
        yield llm


@pytest.fixture(scope="module")
def address(smollm):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--port {port} -t 1 -c 1024 --cache-ram 64 --temp 0 -n 64"
    with subprocess.Popen([sys.executable, "-m", "forerun", "serve", "-m", smollm, *flags.split()]) as server:
        try:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    if httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success:
                        break
                time.sleep(0.05)
            assert server.poll() is None
            yield f"127.0.0.1:{port}"
        finally:
            server.terminate()


@pytest.fixture
def clients(address, monkeypatch):
    """Sends the clients that a block makes to this test's own server, and collects them."""
    made = []

    def redirected(kind):
        def make(base_url, **options):
            assert "127.0.0.1:8080" in base_url
            made.append(kind(base_url=base_url.replace("127.0.0.1:8080", address), **options))
            return made[-1]

        return make

    monkeypatch.setattr(openai, "OpenAI", redirected(openai.OpenAI))
    monkeypatch.setattr(anthropic, "Anthropic", redirected(anthropic.Anthropic))
    return made


def test_every_program_has_a_test():
    source = Path(__file__).read_text()
    assert [path.name for path in (PROGRAMS / "docs").glob("*.py") if f'run("{path.stem}"' not in source] == []
    assert {path.stem for path in (PROGRAMS / "examples").glob("*.py")} == set(EXAMPLES)


def test_the_readme(smollm, capsys):
    stand_in(CHAT_MODEL, smollm)
    run("readme_1")["llm"].close()
    assert capsys.readouterr().out.strip()


def test_chatting_and_streaming(llm, capsys):
    stand_in(CHAT_MODEL, PLAIN)
    out = run("python_1")["out"]
    assert out.tokens == llm.chat(RIVERS, max_tokens=64, seed=1).tokens
    assert capsys.readouterr().out.startswith(f"{out.text} {out.finish_reason} {out.timings}\n")


def test_your_own_loop(llm, capsys):
    run("python_2", llm=llm)
    tokens = llm.generate("The capital of France is", max_tokens=8, temperature=0).tokens
    assert capsys.readouterr().out == "".join(llm.detokenize([token]) for token in tokens)


def test_saving_a_sequence(llm):
    prompt = "Once upon a time there was a river. " * 10
    with LLM(PLAIN, threads=1) as other:
        run("python_3", llm=llm, other_llm=other, long_prompt=prompt)
        assert other.generate(prompt, max_tokens=1).timings.prompt_n == 1


def test_grammars_and_schemas(llm):
    class Recorder:
        def __getattr__(self, name):
            return lambda *arguments, **options: texts.append(getattr(llm, name)(*arguments, **options).text)

    texts = []
    run("sampling_1", llm=Recorder(), messages=RIVERS)
    assert texts[0] in ("yes", "no")
    assert re.match(r'\{\s*"city"\s*:\s*"', texts[1])


def test_a_method_with_the_drafters_signature_is_asked():
    asked, signature = [], run("speculation_1", Sequence=Sequence, Iterable=Iterable)["propose"]

    class Drafter:
        def propose(self, *arguments, **options):
            asked.append(signature(self, *arguments, **options))
            return [(40, 1.0)]

    with LLM(PLAIN, threads=1, draft=Drafter()) as llm:
        assert 0 < llm.generate("Once", max_tokens=4, ignore_eos=True).timings.draft_n <= len(asked)


def test_a_tokenizer_and_a_template_without_the_weights(llm):
    made = run("text_1", path=PLAIN)
    assert made["ids"] == llm.tokenize("Hello", add_special=True)
    ids = made["ChatTemplate"].of(made["file"], made["tokenizer"]).encode(RIVERS)
    assert llm.generate(ids, max_tokens=8, seed=1).tokens == llm.chat(RIVERS, max_tokens=8, seed=1).tokens


def test_embedding_and_ranking(encoder):
    stand_in(EMBEDDER, encoder("bert"))
    stand_in(RANKER, encoder("bert-ranker"))
    made = run("embeddings_1")
    assert (made["vectors"].shape, made["scores"].shape) == ((2, 64), (2,))


def test_a_gpu(opencl_driver, forerun, caplog):
    stand_in("model.gguf", PLAIN)
    with caplog.at_level("INFO", "forerun"):
        run("gpu_1")
    assert "opencl:0" in caplog.text
    assert "opencl:0" in forerun("run", "--list-devices").stdout


def test_the_servers_clients(clients):
    run("server_1")
    ours, theirs = clients
    request = {"model": "any", "messages": RIVERS, "max_tokens": 4}
    text = ours.chat.completions.create(**request).choices[0].message.content
    assert theirs.messages.create(**request).content[0].text == text != ""


def test_a_tool_call(clients):
    made = run("tools_1")
    function = made["reply"].choices[0].message.tool_calls[0].function
    assert function.name == "Weather"
    assert made["Weather"].model_validate_json(function.arguments).city


def write_coder(path):
    """A vocabulary with marks for filling in the middle, in place of ChatML's."""
    marks = {"<|endoftext|>": "<fim_prefix>", "<|im_start|>": "<fim_suffix>", "<|im_end|>": "<fim_middle>"}
    reader, writer = gguf.GGUFReader(PLAIN), gguf.GGUFWriter(path, "llama")
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.")):
            value = field.contents()
            value = [marks.get(token, token) for token in value] if key == "tokenizer.ggml.tokens" else value
            writer.add_key_value(key, value, *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_still_the_current_one_or_runs(request, monkeypatch, capsys, name):
    """The current ones have tests of their own."""
    released, current = (folder / f"{name}.py" for folder in (PROGRAMS / "examples", CURRENT_EXAMPLES))
    arguments, expected = EXAMPLES[name]

    def output():
        stand_in(CHAT_MODEL, request.getfixturevalue("smollm"))
        stand_in(EMBEDDER, request.getfixturevalue("encoder")("bert"))
        write_coder("coder.gguf")
        Path("dog.txt").write_text("Our dog is called Biscuit. <FILL> The end.")
        monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
        capsys.readouterr()
        runpy.run_path(str(released), run_name="__main__")
        return capsys.readouterr().out

    assert (current.exists() and current.read_bytes() == released.read_bytes()) or re.fullmatch(expected, output())
