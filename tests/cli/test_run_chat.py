"""`run` as users of `ollama run` and `llm` expect it: words, pipes and slash commands."""

import json
import re

import pytest

from forerun.api.model import Model
from tests.chat.families import template

OK = "--grammar", 'root ::= "ok"'
NO_TEMPLATE = "--override-kv", "tokenizer.chat_template=str:"


@pytest.fixture
def asked(monkeypatch):
    """The contents of the messages of each request that is submitted."""
    requests, submit = [], Model.submit

    def record(self, request):
        requests.append([message["content"] for message in getattr(request, "messages", ())])
        return submit(self, request)

    monkeypatch.setattr(Model, "submit", record)
    return requests


@pytest.fixture
def chat(forerun, tiny):
    return lambda *arguments: forerun("run", tiny(), "--chat-template", "chatml", *arguments)


@pytest.mark.parametrize(
    ("arguments", "piped", "message"),
    [
        (["Why", "-n", 9, "not?"], "", "Why not?"),
        (["-st", "-p", "summarise"], "notes\\new\r\n", "notes\\new\n\nsummarise"),
        (["-p", "summarise"], "notes\n", "notes\n\nsummarise"),
        (["summarise"], "notes", "notes\n\nsummarise"),
        ([], "one\ntwo\n", "one\ntwo"),
        (["-f", "-"], "notes\n", "notes"),
        (["-n", 9, "- item one"], "", "- item one"),
        (["--", "-5 + 3?"], "", "-5 + 3?"),
    ],
)
def test_words_and_piped_text_make_one_message_and_only_the_answer_is_printed(
    chat, typed, asked, arguments, piped, message
):
    typed(piped)
    done = chat(*OK, *arguments)
    assert (done.returncode, done.stdout, asked) == (0, "ok\n", [[message]])


def test_piped_text_joins_a_raw_prompt_too(chat, typed):
    typed("notes\n")
    assert chat(*OK, "-no-cnv", "-p", "In short:").stdout == "notes\n\nIn short:ok [end of text]\n\n\n"


def test_a_model_without_a_template_continues_a_text_in_a_script_too(forerun, tiny):
    assert forerun("run", "-m", tiny(), *NO_TEMPLATE, *OK, "-p", "It is ").stdout == "It is ok [end of text]\n\n\n"


def test_json_in_a_pipe_is_json_alone(forerun, chat, tiny):
    schema = "-j", '{"properties":{"river":{"enum":["Po"]}},"required":["river"]}'
    for done in (
        chat("-st", *schema, "-p", "A river?"),
        forerun("run", tiny(), *NO_TEMPLATE, "-st", *schema, "-p", "A river?"),
    ):
        assert json.loads(done.stdout) == {"river": "Po"}


def test_reasoning_stays_out_of_a_pipe(forerun, tiny):
    thinking = "--chat-template", template("", reply="<think>")
    letters = [
        f"-l={token}+{500 - 50 * at}" for at, token in enumerate(Model(tiny(), {}).tokenizer.encode("q</think>"))
    ]
    done = forerun("run", tiny(), "Hi", *thinking, *letters, *OK, "--presence-penalty", 1000, "--repeat-last-n", 9)
    assert done.stdout == "ok\n"
    assert done.stderr.split()[0] != "load"


def test_the_model_may_come_from_the_environment(forerun, tiny, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_MODEL", str(tiny()))
    assert forerun("run", *OK, "-st", "-p", "Hi").stdout == "ok\n"
    assert "absent.gguf does not exist" in forerun("run", "absent.gguf", "Hi").stderr


def test_the_version_the_models_and_a_missing_model(forerun, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert re.fullmatch(r"forerun \d\S*\n", forerun("--version").stdout)
    assert (forerun("models").returncode, "no models are cached" in forerun("models").stderr) == (0, True)
    assert "name a model" in forerun("run").stderr


def test_slash_commands_are_not_sent_to_the_model(chat, typed, asked, tmp_path):
    saved = tmp_path / "my chat.json"
    lines = ["/help", "one", f"/save '{saved}'", "/clear", "two", "/nonsense", "/usr/bin?", f"/load {saved}"]
    typed("\n".join([*lines, "/set system Be long.", "/load absent", "three", "/BYE", "never"]))
    done = chat(*OK, "-cnv", "-sys", "Be brief.")
    assert asked == [
        ["Be brief.", "one"],
        ["Be brief.", "two"],
        ["Be brief.", "two", "ok", "/usr/bin?"],
        ["Be long.", "one", "ok", "three"],
    ]
    assert (done.returncode, "/clear" in done.stdout, "/nonsense is no command" in done.stderr) == (0, True, True)
    assert saved.stat().st_mode & 0o777 == 0o600


def test_an_option_can_be_set_between_turns(chat, typed):
    typed("/set max_tokens 2\na\n/set parameter num_predict 3\nb\n/set top_p 7\n/set colour red\nc\n")
    done = chat("-cnv", "--grammar", 'root ::= "x"{9}')
    assert re.findall("x+", done.stdout) == ["xx", "xxx", "xxx"]
    assert "top_p must be a number from 0 to 1" in done.stderr


def test_an_option_can_be_reset_and_a_bad_grammar_is_not_set(chat, typed):
    typed("/set grammar root ::= x\na\n/set max_tokens\nb\n")
    done = chat("-cnv", "-n", 2, "--grammar", 'root ::= "x"{9}')
    assert re.findall("x+", done.stdout) == ["xx", "x" * 9]


def test_an_empty_line_lets_the_model_go_on(chat, typed, tiny):
    typed("\nHi\n\nMore\n")
    x = Model(tiny(), {}).tokenizer.encode("x")[0]
    assert chat("-cnv", "-n", 2, "-l", f"{x}+99").stdout == "\n> \n> xx\n\n> xx\n\n> xx\n\n> \n"


def test_typed_text_stays_as_it_is(chat, typed, asked):
    typed("C:\\new\\table.txt or http://example.com/\n")
    chat(*OK, "-cnv")
    assert asked == [["C:\\new\\table.txt or http://example.com/"]]


def test_save_replaces_only_a_saved_conversation(chat, typed, tiny, tmp_path):
    (tmp_path / "notes").write_text("mine")
    before = tiny().read_bytes()
    typed(f"/save {tmp_path}/chat\nHi\n/save {tmp_path}/chat\n/save {tmp_path}/notes\n/save {tiny()}\n")
    assert chat(*OK, "-cnv").stderr.count("is not a saved conversation") == 2
    assert (tiny().read_bytes(), (tmp_path / "notes").read_text()) == (before, "mine")
    assert len(json.loads((tmp_path / "chat").read_text())) == 2


def test_a_tool_call_is_a_line_of_json_or_an_error(chat, tmp_path):
    (tmp_path / "tools").write_text('[{"name": "clock"}]')
    forced = "Time?", "-c", 1024, "--tool-file", tmp_path / "tools", "--tool-choice", "clock"
    assert json.loads(chat(*forced).stdout) == {"name": "clock", "arguments": {}}
    cut = chat(*forced, "-n", 5)
    assert (cut.returncode, cut.stdout, "cut off" in cut.stderr) == (1, "", True)


def test_an_empty_pipe_is_no_prompt(chat):
    done = chat()
    assert (done.returncode, done.stdout, "there is no prompt" in done.stderr) == (1, "", True)


def test_a_conversation_goes_on_past_a_full_context(chat, typed, asked):
    typed("".join(f"{number}" * 50 + "\n" for number in range(7)) + "~" * 300 + "\nlast\n")
    done = chat(*OK, "-cnv", "-c", 256, "-sys", "Hm.")
    assert (done.returncode, done.stdout.count("ok")) == (0, 8)
    assert (asked[-1][0], asked[-1][-3:]) == ("Hm.", ["6" * 50, "ok", "last"])
    assert "no longer sees the first" in done.stderr
    assert "the prompt is too long" in done.stderr


def test_turns_may_come_from_a_file_as_powershell_saves_it(chat, asked, tmp_path, monkeypatch):
    (tmp_path / "turns").write_text("é\r\ntwo\r\n", "utf-16", newline="")
    with (tmp_path / "turns").open() as file:
        monkeypatch.setattr("sys.stdin", file)
        chat(*OK, "-cnv")
    assert asked[-1] == ["é", "ok", "two"]
