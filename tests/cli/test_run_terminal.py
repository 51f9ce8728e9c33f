"""`run` on a real terminal."""

import json
import os
import sys
from contextlib import contextmanager

import pexpect

LEFT, UP = "\x1b[D", "\x1b[A"
EDITING = "\x1b[?2004h"  # the editor turns bracketed paste on once it has the terminal


@contextmanager
def terminal(model, *arguments):
    command = ["-m", "forerun", "run", "-m", str(model), "--temp", "0", *arguments]
    child = pexpect.spawn(sys.executable, command, env=os.environ | {"TERM": "xterm"}, encoding="utf-8", timeout=60)
    try:
        yield child
    finally:
        child.close(force=True)


def answer(child, keys):
    child.expect_exact(EDITING)
    child.send(keys)


def exit_status(child):
    child.expect(pexpect.EOF)
    child.close()
    return child.exitstatus


def test_lines_can_be_edited_recalled_and_continued(smollm):
    with terminal(smollm, "-l", "2+5") as child:
        answer(child, "What is the capital of Fnce?" + 4 * LEFT + "ra\r")
        child.expect("Paris")
        answer(child, "What is the capital\\\r")
        answer(child, "of Italy?\r")
        child.expect("Rome")
        answer(child, 3 * UP + "\r")
        child.expect("Paris")
        answer(child, "\x04")
        child.expect("eval time")
        assert exit_status(child) == 0


def test_ctrl_c_returns_control_while_writing_and_ends_the_run_while_waiting(tiny):
    endless = "--grammar", 'root ::= "x"*', "--ignore-eos", "--context-shift", "-c", "256"
    with terminal(tiny(), *endless) as child:
        for _ in range(2):
            answer(child, "Go\r")
            child.expect("x{400}")
            child.sendintr()
        answer(child, "\x03")
        child.expect("eval time")
        child.expect("Interrupted by user")
        assert exit_status(child) == 130


def test_ctrl_c_clears_a_half_typed_line(tiny, tmp_path):
    with terminal(tiny(), "--grammar", 'root ::= "ok"') as child:
        answer(child, "a first line\\\r")
        answer(child, "a slip\x03\x03")
        answer(child, "another slip\x03Hello\r")
        answer(child, f"/save {tmp_path / 'chat'}\r")
        answer(child, "/bye\r")
        assert exit_status(child) == 0
    assert [message["content"] for message in json.loads((tmp_path / "chat").read_text())] == ["Hello", "ok"]


def test_a_prompt_in_words_is_answered_once(tiny):
    with terminal(tiny(), "--grammar", 'root ::= "ok"', "Hello", "--no-perf") as child:
        assert (exit_status(child), child.before) == (0, "ok\r\n")


def test_ctrl_c_ends_a_run_that_is_not_interactive(tiny):
    with terminal(
        tiny(), "-no-cnv", "-p", "a", "--grammar", 'root ::= "x"*', "--ignore-eos", "--context-shift"
    ) as child:
        child.expect("x{50}")
        child.sendintr()
        child.expect("Interrupted by user")
        assert exit_status(child) == 130


def test_the_editor_keeps_the_text_that_the_input_continues(tiny):
    with terminal(tiny(), "-no-cnv", "-if", "-p", "Ann says:", "--color", "on") as child:
        child.expect_exact("\x1b[33mAnn says:\x1b[0m")
        child.expect_exact(EDITING)
        child.expect_exact("Ann says:")
        child.send("\x04")
        assert exit_status(child) == 0
