"""Every command line and flag that the released docs show is still accepted. The commands' own tests run them."""

import shlex
from collections import defaultdict
from pathlib import Path

import pytest

HERE = Path(__file__).parent
LINES = (HERE / "programs" / "commands.txt").read_text().splitlines()
# What each command needs beside a flag, if that is not just a model.
REQUIRED = {
    "batch": "-m M -i FILE -o out",
    "convert": "FOLDER",
    "quantize": "IN OUT Q4_0",
    "inspect": "M",
    "lookup create": "-m M -lcs out",
    "lookup merge": "FILE out",
    "models list": "",
}


def flags_by_command():
    found = defaultdict(list)
    for line in (HERE / "flags.txt").read_text().splitlines():
        commands, _, flags = line.partition(": ")
        for command in commands.split(", "):
            found[command] += flags.split(" | ")
    return found


@pytest.fixture
def refusal(forerun):
    """Why a line is refused, or None. An unknown flag is added, so that the whole line is parsed and nothing runs."""
    Path("FILE").write_text('{"title": "{{ 1 }}"}')  # it is both JSON and Jinja
    Path("TYPES").write_text("attn=q8_0")

    def parse(line):
        done = forerun(*shlex.split(line, comments=True), "--no-such-flag")
        return None if done.stderr.endswith("unrecognized arguments: --no-such-flag\n") else f"{line}: {done.stderr}"

    return parse


def test_the_check_notices_an_unknown_flag_and_a_bad_value(refusal):
    assert "--gone" in refusal("run -m M --gone")
    assert "many" in refusal("run -m M -t many")


def test_the_command_lines(refusal):
    # --list-devices answers at once, so test_programs.py runs it where there is a driver.
    lines = [line.removeprefix("forerun ") for line in LINES if "--list-devices" not in line]
    assert [*filter(None, map(refusal, lines))] == []


@pytest.mark.slow
@pytest.mark.parametrize(("command", "flags"), flags_by_command().items(), ids=flags_by_command())
def test_the_flags(forerun, refusal, command, flags):
    assert forerun(*command.split(), "--help").returncode == 0
    lines = [f"{command} {REQUIRED.get(command, '-m M')} {flag}" for flag in flags]
    assert [*filter(None, map(refusal, lines))] == []
