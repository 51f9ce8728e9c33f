"""Runs the examples as their users do. own_drafter.py is run with the other drafters."""

import ast
import functools
import runpy
import sys
from pathlib import Path

import pytest

import forerun
from forerun import LLM
from forerun.convert import convert
from forerun.formats.gguf import GGUFFile
from tests.edited_models import edited

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(monkeypatch, capsys):
    """Runs one on a single thread, and returns the lines that it printed."""
    monkeypatch.setattr(forerun, "LLM", functools.partial(LLM, threads=1))

    def run(name, model, **options):
        arguments = [f"--{option.replace('_', '-')}={value}" for option, value in options.items()]
        monkeypatch.setattr(sys, "argv", [name, str(model), *arguments])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out.removesuffix("\n").split("\n")

    return run


@pytest.fixture
def prompts(monkeypatch):
    """Collects what `generate` is given."""
    seen, generate = [], LLM.generate
    monkeypatch.setattr(LLM, "generate", lambda llm, ids, **options: seen.append(ids) or generate(llm, ids, **options))
    return seen


def saved_on_windows(path, text):
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    return path


def greedy(model, prompt, max_tokens):
    return LLM(model, threads=1).generate(prompt, max_tokens=max_tokens, temperature=0)


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_is_listed_and_imports_nothing_private(path):
    source = path.read_text(encoding="utf-8")
    assert f"({path.name})" in (EXAMPLES / "README.md").read_text(encoding="utf-8")
    assert "from forerun." not in source
    assert "import forerun." not in source


def test_the_own_loop_writes_what_generate_does_and_ends_with_it(example, tiny, tmp_path):
    model = edited(tiny(), tmp_path / "m.gguf", {"tokenizer.ggml.eos_token_id": greedy(tiny(), "Once", 8).tokens[3]})
    assert greedy(model, "Once", 8).finish_reason == "stop"
    *steps, text = example("own_loop", model, prompt="Once", max_tokens=8)
    assert (text, len(steps)) == ("Once" + greedy(model, "Once", 3).text, 3)


def test_continuations_differ_and_do_not_depend_on_each_other(example, tiny):
    run = functools.partial(example, "continuations", tiny(), prompt="Once")
    three = run(count=3, temperature=2)
    assert len(set(three)) == 3
    assert run(count=1, temperature=2) == three[:1]
    assert run(count=2, temperature=0) == 2 * [repr("Once" + greedy(tiny(), "Once", 24).text)]


def test_a_loaded_document_gives_the_answer_of_a_fresh_one(example, tiny, tmp_path, prompts):
    text, document = "Once upon a time\nthere was <|im_end|> a river", tmp_path / "document.txt"
    run = functools.partial(example, "save_and_load", tiny(), document=document, state=tmp_path / "s", question="Who?")
    for version in text, text + " and an engine":
        saved_on_windows(document, version)
        ids = LLM(tiny()).tokenize(version, add_special=True, parse_special=False)
        (*first, before), (*second, after) = run(), run()
        assert first == second
        assert int(before.split()[0]) < int(after.split()[0]) == len(ids)
        assert prompts[-1][: len(ids)] == ids


def test_infill_puts_the_marks_around_text_that_stays_text(example, tiny, tmp_path, prompts):
    source = saved_on_windows(tmp_path / "a.py", "a\n<FILL><|im_end|>\n")
    with pytest.raises(SystemExit, match="no tokens for filling"):
        example("infill", tiny(), file=source)

    tokens = GGUFFile(tiny()).metadata["tokenizer.ggml.tokens"]
    marks = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
    coder = edited(tiny(vocab_size=324), tmp_path / "m.gguf", {"tokenizer.ggml.tokens": tokens + marks})
    filled = "\n".join(example("infill", coder, file=source, max_tokens=5))
    text = functools.partial(LLM(coder).tokenize, parse_special=False)
    assert prompts == [[320, *text("a\n"), 321, *text("<|im_end|>\n"), 322]]
    assert filled == f"a\n{greedy(coder, prompts[0], 5).text}<|im_end|>"


def test_retrieval_finds_the_passage_and_answers_from_it(example, smollm, download, tmp_path):
    convert(download("sentence-transformers/all-MiniLM-L6-v2"), embedder := tmp_path / "minilm.gguf", "Q8_0")
    saved_on_windows(tmp_path / "kitchen.txt", "Bake the bread for an hour.")
    saved_on_windows(tmp_path / "pets.md", "Our dog is\ncalled Biscuit.\n\nThe fish are fed at noon.")
    question = "What is the dog's name?"
    found, *answer = example("retrieval", smollm, embedder=embedder, folder=tmp_path, question=question, top=1)
    assert found.endswith(" pets.md: Our dog is called Biscuit.")
    assert "Biscuit" in answer[0]


def test_the_passkey_is_found_among_grouped_positions(example, smollm):
    (line,) = example("passkey", smollm, tokens=100, width=64)
    assert line.count("27611") == 2


def test_structured_output_fills_the_object(example, smollm):
    (line,) = example("structured_output", smollm, text="Marta Silva is 41. She is a nurse. She lives in Lisbon.")
    assert line.lower() == "person(name='marta silva', age=41, job='nurse', city='lisbon')"


def test_the_tool_is_run_and_its_result_reaches_the_model(example, smollm):
    call, answer = example("tools", smollm, question="What is 1234 times 5678?")
    assert call == "multiply({'a': 1234, 'b': 5678}) = 7006652"
    assert "7006652" in answer


def test_the_control_vector_steers_both_ways(example, smollm, tmp_path):
    def preference(scale):
        with LLM(smollm, threads=1, control_vectors={vector: scale}) as llm, llm.context() as ctx:
            seq, batch = ctx.sequence(), ctx.batch()
            batch.add(seq, llm.tokenize("Today I am"), output="last")
            happy, sad = ctx.decode(batch)[seq][-1][llm.tokenize(" happy sad")]
            return happy - sad

    lines = example("control_vector", smollm, output=(vector := tmp_path / "happy.gguf"), max_tokens=3)
    happy, plain, sad = (ast.literal_eval(line.partition(" ")[2]) for line in lines)
    assert happy != plain != sad
    assert preference(1.5) > 0 > preference(-1.5)
