import signal
import subprocess
import sys

import pytest

# The signal comes twice, as it does from `timeout`: when the output is all but complete, and during the cleanup.
SCRIPT = """
import os, pathlib, signal, sys
from forerun.cli import main
unlink, number = pathlib.Path.unlink, int(sys.argv[1])
def stop(_):
    pathlib.Path.unlink = lambda *arguments, **options: (signal.raise_signal(number), unlink(*arguments, **options))
    signal.raise_signal(number)
os.fsync = stop
main(sys.argv[2:])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "command"),
    [
        (signal.SIGTERM, "convert {folder} --split-max-tensors 5"),
        (signal.SIGHUP, "quantize {model} out.gguf Q8_0"),
        (signal.SIGTERM, "imatrix -m {model} -p abcdefgh -c 2 -t 1"),
        (signal.SIGTERM, "lookup create -m {model} -p abcdefgh -lcs out"),
        (signal.SIGTERM, "tokenize -m {folder}:Q8_0 -p a"),
    ],
)
def test_a_terminated_command_leaves_no_partial_file(tiny, tmp_path, monkeypatch, number, command):
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path))
    model = tiny("llama", "F32")
    words = [word.format(model=model, folder=model.parent) for word in command.split()]
    assert subprocess.run([sys.executable, "-c", SCRIPT, str(int(number)), *words], cwd=tmp_path).returncode == -number
    left = {path.name for path in tmp_path.rglob("*") if path.parent.name != "locks"}
    assert left <= {"models", "locks", "partial"}
