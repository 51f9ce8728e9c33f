import io
import re
import sys

import pytest

from forerun import LLM

GREEDY = "--temp", 0


@pytest.fixture
def typed(monkeypatch):
    return lambda text: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))


def test_a_completion_is_the_prompt_and_what_the_library_generates(forerun, smollm):
    result = forerun("run", "-m", smollm, "-no-cnv", "-p", "Once upon a", "-n", 12, "-s", 5)
    assert result.stdout == "Once upon a" + LLM(smollm).generate("Once upon a", max_tokens=12, seed=5).text + "\n\n"
    assert re.search(r"prompt eval time = +[\d.]+ ms / +3 tokens", result.stderr)


def test_a_single_turn_answers_and_ends(forerun, smollm):
    result = forerun("run", "-m", smollm, "-st", "-p", "What is the capital of France?", *GREEDY)
    assert (result.returncode, "Paris" in result.stdout) == (0, True)


def test_a_conversation_remembers_its_turns(forerun, smollm, typed):
    typed("My name is Ingrid.\r\nWhat is my name?\r\n")
    llm, messages = LLM(smollm), []
    for said in "My name is Ingrid.", "What is my name?":
        messages.append({"role": "user", "content": said})
        messages.append({"role": "assistant", "content": llm.chat(messages, temperature=0).text})
    first, second = messages[1]["content"], messages[3]["content"]
    assert forerun("run", "-m", smollm, *GREEDY).stdout == f"\n> {first}\n\n> {second}\n\n> EOF by user\n\n\n"


def test_colour_marks_the_accepted_tokens(forerun, smollm):
    arguments = "run", "-m", smollm, "-no-cnv", "-p", "one two three " * 4, "-n", 12, *GREEDY, "--draft", "ngram-cache"
    plain, coloured = forerun(*arguments), forerun(*arguments, "--color")
    assert re.sub(r"\x1b\[\d+m", "", coloured.stdout) == plain.stdout
    assert coloured.stdout.count("\x1b[34m") == int(re.search(r"(\d+) accepted", coloured.stderr)[1]) > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-c", 256, "-p", "~" * 253], "253 tokens"),
        (["-f", "absent.txt"], "absent.txt"),
        (["--top-p", "nan"], "top_p"),
        (["--draft", "off", "--spec-type", "ngram-cache"], "contradict"),
        (["-lcs", "absent.ngrams"], "absent.ngrams"),
    ],
)
def test_a_mistake_is_one_line(forerun, tiny, arguments, message):
    result = forerun("run", "-m", tiny(), "-no-cnv", *arguments)
    assert result.returncode
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1
