"""Converted models are listed, run offline with no new conversion, and removed."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

MODIFIED = 1_700_000_000  # the checkpoint's time when it was converted
FLAGS = "-t", "1", "-no-cnv", "-p", "Once upon", "-n", "12", "--seed", "1"


@pytest.fixture
def files(stored):
    """Each cached model's file, by its name. A folder's entry depends on the folder's path, so it is moved to match."""
    checkpoint, cache = stored / "hub" / "checkpoint", stored / "hub" / "cache" / "models"
    for path in checkpoint.iterdir():
        os.utime(path, (MODIFIED, MODIFIED))
    (entry,) = (cache / "folders").iterdir()
    entry = entry.rename(entry.with_name(hashlib.sha256(bytes(checkpoint)).hexdigest()[:16]))
    (entry / ".source").write_bytes(bytes(checkpoint))
    return {
        "org/tiny:Q4_0": cache / "hub/org/tiny/Q4_0/tiny-Q4_0.gguf",
        "org/tiny:Q8_0": cache / "hub/org/tiny/Q8_0/tiny-Q8_0.gguf",
        f"{checkpoint}:Q8_0": next(entry.glob("Q8_0/*.gguf")),
    }


def listed(forerun):
    return {model["name"]: Path(model["path"]) for model in json.loads(forerun("models", "list", "--json").stdout)}


def test_each_is_listed(forerun, files):
    assert listed(forerun) == files


@pytest.mark.parametrize(("name", "index"), [("org/tiny:q4_0", 0), ("org/tiny", 1), ("hub/checkpoint", 2)])
def test_each_runs_by_name_from_its_cached_file(forerun, typed, files, name, index):
    def times():
        return {path: path.stat().st_mtime_ns for path in Path("hub/cache").rglob("*.gguf")}

    before, command = times(), [sys.executable, "-m", "forerun", "run", "-m", name, *FLAGS]
    done = subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, input=b"", capture_output=True)
    assert done.returncode == 0, done.stderr
    assert times() == before
    typed("")
    assert done.stdout.decode(errors="replace") == forerun("run", "-m", [*files.values()][index], *FLAGS).stdout


def test_each_can_be_removed(forerun, files):
    for name in [*files]:
        assert forerun("models", "rm", name).returncode == 0
        assert not files.pop(name).exists()
        assert listed(forerun) == files
