"""Nothing that was fetched is lost, and nothing of two versions of a file is joined."""

import errno
import json
import os
import resource
import subprocess
import sys
import time
from collections import namedtuple

import pytest

from forerun.errors import ModelError
from forerun.hub import downloads, resolve
from forerun.hub.cache import cached_models, partial_downloads
from tests.hub.files import stored

SHARDS = "m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(downloads, "_PAUSES", (0,))


@pytest.fixture
def model(hub, ready):
    hub.repositories["org/repo"] = ready("m-Q8_0.gguf")
    return hub.repositories["org/repo"]["m-Q8_0.gguf"]


def interrupt(hub, name, allowance):
    hub.allowance = hub.sent + allowance
    with pytest.raises(ModelError, match=r"the download of \S+ failed: .*; the same command resumes it\Z"):
        resolve(name)
    hub.allowance, hub.sent = None, 0
    hub.downloads.clear()


def test_a_connection_that_keeps_dropping_still_brings_the_file(hub, model):
    hub.most_at_once, hub.redirects = len(model) // 10, True
    assert resolve("org/repo").read_bytes() == model
    assert hub.sent < len(model) + 20


def test_a_large_file_comes_in_several_requests(hub, model, monkeypatch):
    monkeypatch.setattr(downloads, "_REQUEST_BYTES", len(model) // 3)
    assert resolve("org/repo").read_bytes() == model
    assert len(hub.requests) == 2 + 4


@pytest.mark.parametrize("digests", [True, False])
def test_the_next_run_fetches_only_the_rest(hub, cache, ready, digests):
    hub.repositories["org/repo"], hub.lists_digests = (files := ready(*SHARDS, "mmproj-F16.gguf")), digests
    interrupt(hub, "org/repo", len(files[SHARDS[0]]) + 1000)
    assert (cached_models(), [model.name for model in partial_downloads()]) == ([], ["org/repo:Q8_0"])
    entry = resolve("org/repo").parent
    assert {path.name: path.read_bytes() for path in entry.iterdir()} == files
    assert hub.sent == len(files[SHARDS[1]]) - 999 + len(files["mmproj-F16.gguf"])
    assert not any(name.startswith("downloads") for name in stored(cache))


@pytest.mark.parametrize("digests", [True, False])
def test_a_file_that_has_changed_is_begun_again(hub, ready, digests):
    hub.repositories["org/repo"], hub.lists_digests = (files := ready(*SHARDS)), digests
    interrupt(hub, "org/repo", len(files[SHARDS[0]]) + 1000)
    changed = {name: contents.replace(b"m-Q8_0", b"n-Q8_0") for name, contents in files.items()}
    hub.repositories["org/repo"], hub.commit = changed, "f" * 40
    assert {path.name: path.read_bytes() for path in resolve("org/repo").parent.iterdir()} == changed


def test_a_commit_that_changes_other_files_loses_nothing(hub, model):
    interrupt(hub, "org/repo", 5000)
    hub.repositories["org/repo"]["README.md"], hub.commit = b"new", "f" * 40
    assert (resolve("org/repo").read_bytes(), hub.sent) == (model, len(model) - 4999)


def test_a_run_that_lacks_the_token_loses_nothing(hub, checkpoint_files):
    hub.repositories["org/tiny"] = checkpoint_files
    interrupt(hub, "org/tiny", sum(map(len, checkpoint_files.values())) // 2)
    before, hub.gated, hub.lists_digests = partial_downloads(), {"org/tiny"}, False
    with pytest.raises(ModelError, match="gated"):
        resolve("org/tiny")
    assert partial_downloads() == before


def test_a_file_that_has_been_renamed_leaves_nothing_behind(hub, model):
    interrupt(hub, "org/repo", 5000)
    hub.repositories["org/repo"]["Q8_0.gguf"] = model
    assert [path.name for path in resolve("org/repo").parent.iterdir()] == ["Q8_0.gguf"]


def test_a_server_that_ignores_ranges_gives_the_same_file(hub, model):
    interrupt(hub, "org/repo", 5000)
    hub.heeds_ranges = False
    assert resolve("org/repo").read_bytes() == model


def test_a_part_that_was_damaged_on_the_disk_never_becomes_a_model(hub, cache, model):
    interrupt(hub, "org/repo", 5000)
    next(cache.rglob("*.incomplete")).write_bytes(bytes(5000))
    with pytest.raises(ModelError, match="does not have the SHA-256"):
        resolve("org/repo")
    assert resolve("org/repo").read_bytes() == model


@pytest.mark.parametrize("ending", ["kill", "terminate"])
def test_a_process_that_is_ended_loses_nothing(hub, cache, ready, model, ending):
    hub.proceed.clear()
    with subprocess.Popen([sys.executable, "-m", "forerun", "models", "pull", "org/repo"]) as process:
        while process.poll() is None and [one.size for one in partial_downloads()] != [len(model) // 2]:
            time.sleep(0.02)
        getattr(process, ending)()
    assert (process.returncode < 0, cached_models()) == (True, [])
    hub.proceed.set()
    hub.repositories["org/other"] = ready("other.gguf")
    resolve("org/other")
    assert list((cache / "partial").iterdir()) == []
    hub.sent = 0
    assert (resolve("org/repo").read_bytes(), hub.sent) == (model, len(model) - len(model) // 2 + 1)


def test_a_disk_that_fills_during_a_download_loses_nothing(hub, model):
    script = (
        "import resource, sys, forerun.cli, forerun.cli.models, forerun.hub.sources, forerun.runtime;"
        f"resource.setrlimit({resource.RLIMIT_FSIZE}, (50_000, 50_000)); sys.exit(forerun.cli.main())"
    )
    command = [sys.executable, "-B", "-c", script, "models", "pull", "org/repo"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "is full" in result.stderr
    hub.sent = 0
    assert (resolve("org/repo").read_bytes(), hub.sent) == (model, len(model) - 49_999)


def test_a_download_that_cannot_fit_is_not_begun(hub, model, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: namedtuple("Usage", "free")(len(model) - 1))
    with pytest.raises(ModelError, match=r"is full; free space .*needs 0.0 GB"):
        resolve("org/repo")
    assert hub.downloads == []


@pytest.mark.parametrize("command", [["models", "pull", "org/tiny:Q4_0"], ["convert", "org/tiny"]])
def test_a_disk_that_fills_during_the_conversion_loses_nothing(hub, cache, checkpoint_files, forerun, command):
    def fail(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    hub.repositories["org/tiny"] = checkpoint_files
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("forerun.convert.writing.encode_all", fail)
        assert "No space left" in forerun(*command).stderr
    assert [model.name for model in partial_downloads()] == ["org/tiny:CHECKPOINT"]
    hub.requests.clear()
    resolve("org/tiny:Q8_0")
    assert (len(hub.requests), stored(cache)) == (1, ["hub/org/tiny/Q8_0/tiny-Q8_0.gguf"])


def test_a_checkpoint_resumes_to_the_same_conversion(hub, checkpoint_files):
    hub.repositories |= {"a/tiny": checkpoint_files, "b/tiny": checkpoint_files}
    total = sum(map(len, checkpoint_files.values()))
    interrupt(hub, "a/tiny", total - 1000)
    resumed = resolve("a/tiny")
    assert hub.sent <= 1002
    assert resumed.read_bytes() == resolve("b/tiny").read_bytes()


def test_what_is_partial_is_listed_and_can_be_dropped(hub, cache, ready, forerun):
    hub.repositories["org/repo"] = ready("m-Q8_0.gguf", "m-Q4_0.gguf", "m-F16.gguf")
    resolve("org/repo:F16")
    for quant in "Q4_0", "Q8_0":
        interrupt(hub, f"org/repo:{quant}", 5000)
    assert [line.split()[::3] for line in forerun("models").stdout.splitlines()] == [
        ["org/repo:F16"],
        ["org/repo:Q4_0", "partial"],
        ["org/repo:Q8_0", "partial"],
    ]
    last = json.loads(forerun("models", "list", "--json").stdout)[-1]
    assert last == {"name": "org/repo:Q8_0", "path": f"{cache}/downloads/org/repo/Q8_0", "size": 5000, "partial": True}
    assert forerun("models", "rm", "org/repo:q4_0").stdout == "removed org/repo:Q4_0\n"
    assert forerun("models", "rm", "org/repo").stdout == "removed org/repo:F16\nremoved org/repo:Q8_0\n"
    assert stored(cache) == []


def test_pull_prints_each_path_and_goes_on_past_a_failure(hub, ready, checkpoint_files, forerun):
    novel = {"m.gguf": ready.model("m", {"general.architecture": "novel"})}
    hub.repositories |= {"org/novel": novel, "org/ready": ready("r.gguf"), "org/tiny": checkpoint_files}
    result = forerun("models", "pull", "org/novel", "org/ready", "org/tiny:f16")
    hub.requests.clear()
    assert result.stdout.splitlines() == [str(resolve("org/ready")), str(resolve("org/tiny:F16"))]
    assert (result.returncode, hub.requests, "m.gguf" in hub.downloads) == (1, [], False)
    assert "unknown architecture 'novel'" in result.stderr.splitlines()[-1]
