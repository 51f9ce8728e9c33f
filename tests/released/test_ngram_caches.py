"""A corpus index and a dynamic cache keep every count, and draft as they did."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

STATS = json.loads((Path(__file__).parent / "stored" / "ngrams" / "stats.json").read_text())
MODEL = "../models/plain.gguf"


@pytest.fixture(autouse=True)
def among_the_caches(stored, monkeypatch):
    monkeypatch.chdir(stored / "ngrams")


def counts(path):
    """Those of a file in llama.cpp's format, by key and follower."""
    numbers, found, at = np.fromfile(path, "<i4").tolist(), Counter(), 0
    while at < len(numbers):
        key, first, at = numbers[at : at + 4], at + 5, at + 5 + 2 * numbers[at + 4]
        found.update({(*key, numbers[place]): numbers[place + 1] for place in range(first, at, 2)})
    return found


def exported(forerun, name):
    done = forerun("lookup", "merge", "--format", "llama.cpp", name, "exported")
    assert done.returncode == 0, done.stderr
    return counts("exported")


@pytest.mark.parametrize("caches", STATS)
def test_the_drafts_are_the_released_ones(forerun, caches):
    done = forerun("lookup", "stats", "-m", MODEL, "-f", "sample.txt", "-c", 256, "--json", *caches.split())
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout).items() >= STATS[caches].items()


@pytest.mark.parametrize("name", ["static", "dynamic"])
def test_every_count_is_read(forerun, name):
    assert exported(forerun, f"{name}.ngrams") == counts(f"{name}.llama-cpp")


def test_a_run_adds_to_the_dynamic_cache_and_loses_nothing(forerun, typed):
    typed("")
    flags = "run", "-m", MODEL, "-t", 1, "-no-cnv", "-p", "Once upon a time", "-n", 16, "--seed", 1
    drafted = forerun(*flags, "--draft", "ngram-cache", "-lcs", "static.ngrams", "-lcd", "dynamic.ngrams")
    assert (drafted.returncode, drafted.stdout) == (0, forerun(*flags, "--draft", "off").stdout)
    assert exported(forerun, "dynamic.ngrams") > counts("dynamic.llama-cpp")
