import io
import os
import re
import sys

import pytest

from forerun import LLM
from forerun.backends.cpu import CpuBackend
from forerun.cli import run
from forerun.cli.parser import Parser

GREEDY = "--temp", 0
FLAG = re.compile(r"(?:^|(?<=, )|(?<=,  )|(?<=,   )|(?<=,    ))--?[a-zA-Z][\w-]*")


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
    assert forerun("run", smollm, "-cnv", *GREEDY).stdout == f"\n> {first}\n\n> {second}\n\n> \n"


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
        (["--grammar", 'root ::= a\na ::= ("x"'], "line 2"),
        (["--grammar", "root ::= a\na ::= other"], "line 2"),
        (["-j", "{\n,"], "line 2"),
        (["-j", '{"type": "colour"}'], "colour"),
        (["--chat-template", "\n{% if %}"], "line 2"),
        (["--chat-template", "vicuna"], "chatml"),
        (["-gan", 3, "-gaw", 16], "multiple"),
        (["--samplers", "top_k;best"], "best"),
        (["--sampling-seq", "kz"], "'z'"),
        (["-l", "5"], "ID+BIAS"),
        (["-l", "999+1", "-p", "a"], "999"),
        (["--mirostat", 3], "mirostat"),
        (["--rope-freq-base", -5], "rope_freq_base"),
        (["--prompt-cache-all"], "--prompt-cache FILE"),
        (["--prompt-cache", "x", "--prompt-cache-all", "-i"], "-i"),
        (["-c", 256, "--context-shift", "--keep", 300, "-p", "~" * 254], "254"),
        (["--adaptive-target", 0.5], "--adaptive-target is not supported"),
        (["-Cr", "900-901"], "cores"),
        (["--chat-template-file", os.devnull], f"{os.devnull} is empty"),
        (["--grammar", 'root ::= "a"', "-j", "{}"], "either a grammar or a JSON schema"),
        (["--top-k", "many"], "'many' is not a whole number"),
        (["-lcs", "absent.ngrams"], "absent.ngrams"),
    ],
)
def test_a_mistake_is_one_line(forerun, tiny, arguments, message):
    result = forerun("run", "-m", tiny(), "-no-cnv", "--no-perf", *arguments)
    assert result.returncode
    assert message in result.stderr
    assert len(result.stderr.strip().splitlines()) == 1


def test_every_flag_of_llama_completion_is_known(llama_cpp):
    usage = llama_cpp("completion", "--help").stdout
    flags = {flag for line in usage.splitlines() if re.match(r"--?[a-zA-Z]", line) for flag in FLAG.findall(line[:40])}
    parser = Parser()
    run.configure(parser)
    assert len(flags) > 200
    assert {flag for flag in flags if not any(known.startswith(flag) for known in parser.flags)} == set()


def test_a_flag_without_effect_is_named(forerun, tiny):
    result = forerun("run", "-m", tiny(), "-no-cnv", "-p", "a", "-n", 1, "-sm", "row", "-fa", "--mlock")
    assert result.returncode == 0
    assert all(f"{flag} has no effect" in result.stderr for flag in ("-sm", "-fa", "--mlock"))


def test_values_may_begin_with_a_dash_and_flags_may_have_underscores(forerun, tiny):
    common = "run", "-m", tiny(), "-no-cnv", "-n", 5, "-s", 1
    result = forerun(*common, "-p", "---top_k", "-r", "->", "--top_k", 1, "--presence-penalty", "-1e-1")
    assert result.stdout == forerun(*common, "--prompt=---top_k", "--top-k=1", "--presence-penalty=-0.1").stdout != ""


def test_no_input_ends_a_conversation(forerun, tiny, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b'b"\\xff"\ncaf\xe9\nlast\n')))
    result = forerun("run", "-m", tiny(), "-cnv", "--grammar", 'root ::= "ok"')
    assert (result.returncode, result.stdout.count("> ok"), result.stderr.count("not valid UTF-8")) == (0, 3, 1)


def test_the_budget_of_a_single_turn_is_the_replys(forerun, tiny, typed):
    typed("a question that is longer than the budget\n")
    result = forerun("run", "-m", tiny(), "-cnv", "-st", "-n", 4, "--grammar", 'root ::= "x"{9}')
    assert result.stdout == "xxxx\n"


def test_the_log_can_be_silenced_or_copied(forerun, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_PORT", "2")
    common = "run", "-m", tiny(), "-no-cnv", "-p", "a", "-n", 1, "-sm", "row"
    copied = forerun(*common, "--log-file", tmp_path / "log")
    assert forerun(*common, "--log-disable").stderr == ""
    assert "LLAMA_ARG_PORT has no effect" in copied.stderr == (tmp_path / "log").read_text()


def test_files_as_windows_saves_them(forerun, tiny, tmp_path):
    texts = {"-f": "one\ntwo\n", "-sysf": "be\nbrief\n", "--grammar-file": "root ::= word+\n\nword ::= [a-z]\n"}
    texts["--chat-template-file"] = "{% for m in messages %}\n{{ m.content }}\n{% endfor %}\n"

    def output(encoding, newline):
        for flag, text in texts.items():
            (tmp_path / flag).write_text(text, encoding, newline=newline)
        files = [part for flag in texts for part in (flag, tmp_path / flag)]
        return forerun("run", "-m", tiny(), "-st", "--display-prompt", "-n", 9, "-s", 1, *files).stdout

    assert output("utf-8-sig", "\r\n") == output("utf-8", "\n")
    assert re.match(r"be\nbrief\none\ntwo\n[a-z]", output("utf-8", "\n"))


def test_a_template_that_rewrites_history_is_followed_from_the_first_change(forerun, tiny, typed, monkeypatch):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.content if m.role == 'user' else '...' }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>{% endif %}"
    )
    said, spans, run_step = ["~" * 70, "second", "third"], [], CpuBackend.run
    monkeypatch.setattr(CpuBackend, "run", lambda self, batch, **_: spans.extend(batch) or run_step(self, batch))
    typed("\n".join(said))
    forerun("run", tiny(), "-cnv", "--chat-template", template, "--grammar", 'root ::= "ok"', "--draft", "off")
    llm = LLM(tiny())
    prompts = [span for span in spans if len(span.tokens) > 1]
    assert [llm.detokenize(span.tokens) for span in prompts] == [said[0], "...second", "...third"]
    assert prompts[1].start == prompts[0].end


def test_a_conversation_goes_on_across_shifts_whatever_the_steps(forerun, tiny, typed):
    def talk(*options):
        typed(("~" * 60 + "\n") * 8)
        grammar = "root ::= [a-z]{40}"
        return forerun(
            "run", tiny(), "-cnv", "-c", 256, "--context-shift", "-s", 1, "--grammar", grammar, *options
        ).stdout

    assert len(re.findall(r"> [a-z]{40}\n", talk())) == 8
    assert talk() == talk("--draft", "off", "-ub", 7, "-t", 1, "-tb", 3, "--poll", 0)


def test_a_raw_text_goes_on_across_shifts_between_inputs(forerun, tiny, typed):
    def talk(*options):
        typed(("~" * 60 + "\n") * 8)
        flags = "-no-cnv", "-if", "-p", "a", "-c", 256, "--context-shift", "-s", 1, "--grammar", "root ::= [a-z]{40}"
        return forerun("run", tiny(), *flags, *options).stdout

    assert len(re.findall(r"[a-z]{40}\n", talk())) == 8
    assert talk() == talk("--draft", "off", "-ub", 7)


class TestPromptCache:
    @pytest.fixture
    def cached(self, forerun, tiny, tmp_path):
        def run(prompt, *options, model=None):
            arguments = "-no-cnv", "-p", prompt, "-n", 9, "-s", 2, "--ignore-eos", "--prompt-cache", tmp_path / "state"
            return forerun("run", "-m", model or tiny(), *arguments, *options)

        return run

    @staticmethod
    def evaluated(result):
        return int(re.search(r"prompt eval time.*/ +(\d+) tokens", result.stderr)[1])

    def test_resumed_output_equals_fresh_output(self, cached, tmp_path):
        fresh = cached("~" * 100, "--prompt-cache-ro")
        assert not (tmp_path / "state").exists()
        results = [cached("~" * 90), cached("~" * 100), cached("~" * 100), cached("")]
        assert [self.evaluated(result) for result in results] == [91, 11, 1, 1]
        assert [result.stdout for result in results[1:]] == [fresh.stdout] * 3

    def test_all_saves_the_output_too(self, cached):
        first = cached("~" * 20, "--prompt-cache-all")
        assert "matches 28 of the prompt's 28" in cached("").stderr
        assert first.returncode == 0

    def test_self_extend_resumes_from_its_first_group(self, cached):
        first, second = (cached("~" * 100, "-gan", 2, "-gaw", 32, "--prompt-cache-all") for _ in range(2))
        assert (self.evaluated(first), self.evaluated(second), first.stdout) == (100, 68, second.stdout)
        assert "the output is not saved" in first.stderr

    def test_other_settings_recompute_once(self, cached):
        fresh = cached("~" * 70, "-ctk", "q8_0", "--prompt-cache-ro")
        cached("~" * 70)
        again, then = cached("", "-ctk", "q8_0"), cached("", "-ctk", "q8_0")
        assert ("evaluating its tokens again" in again.stderr, "again" in then.stderr) == (True, False)
        assert again.stdout == then.stdout == fresh.stdout

    def test_a_file_that_cannot_be_used_is_named_and_left_alone(self, cached, tiny, tmp_path):
        cached("~" * 70)
        good = (tmp_path / "state").read_bytes()
        for content, model, cause in [
            (good, tiny(weights="Q4_0"), "another model"),
            (good[:-100], None, "cut"),
            (good[:70] + b"?" + good[71:], None, "checksum"),
            (good[:-50] + b"??" + good[-48:], None, "checksum"),
            (b"nsgg" + bytes(99), None, "llama.cpp"),
            (b"my notes", None, "not a saved state"),
        ]:
            (tmp_path / "state").write_bytes(content)
            result = cached("~" * 80, model=model)
            assert (result.returncode, cause in result.stderr) == (1, True)
            assert (tmp_path / "state").read_bytes() == content

    def test_a_failed_save_leaves_the_old_state_whole(self, cached, tmp_path, monkeypatch):
        cached("~" * 70)
        good = (tmp_path / "state").read_bytes()
        monkeypatch.setattr(os, "fsync", lambda _: os.close(-1))
        assert "cannot be saved" in cached("~" * 80).stderr
        assert [path.read_bytes() for path in tmp_path.iterdir()] == [good]
