"""The first release chose by names and converted everything to Q8_0. What it cached wrongly is put right on use."""

import shutil

import pytest
from huggingface_hub import constants

from forerun import LLM
from forerun.convert import convert
from forerun.errors import ModelError
from forerun.hub import resolve
from tests.encoder_checkpoints import make_encoder
from tests.hub.files import name_in, stored

MODEL, HEAD = "m-MXFP4.gguf", "eagle3-m-Q8_0.gguf"


@pytest.fixture
def offline(monkeypatch):
    return lambda state=True: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", state)


def fill(cache, quant, name, contents, *, default=True):
    """An entry as the first release leaves it."""
    (entry := cache / "hub/org/repo" / quant).mkdir(parents=True)
    (entry / name).write_bytes(contents)
    if default:
        (entry.parent / ".default").write_text(quant)
    return entry / name


@pytest.mark.parametrize("kind", ["eagle3", "dflash", "assistant", "mtp", "adapter", "vocabulary"])
def test_a_side_file_that_stands_for_the_bare_name_gives_way_to_the_model(hub, cache, ready, kind):
    hub.repositories["org/repo"] = files = ready(MODEL) | {HEAD: getattr(ready, kind)(HEAD)}
    fill(cache, "Q8_0", HEAD, files[HEAD])
    assert name_in(resolve("org/repo")) == MODEL
    assert stored(cache) == ["hub/org/repo/.default", f"hub/org/repo/MXFP4/{MODEL}"]
    hub.requests.clear()
    assert (name_in(resolve("org/repo")), hub.requests) == (MODEL, [])


def test_a_side_file_gives_way_to_the_model_of_its_own_type(hub, cache, ready):
    hub.repositories["org/repo"] = files = ready("mtp-m-Q8_0.gguf", "m-UD-Q8_0.gguf")
    fill(cache, "Q8_0", "mtp-m-Q8_0.gguf", files["mtp-m-Q8_0.gguf"], default=False)
    resolve("org/repo:Q8_0")
    assert stored(cache) == ["hub/org/repo/Q8_0/m-UD-Q8_0.gguf"]


def test_offline_the_side_file_is_named_or_a_cached_model_is_taken(hub, cache, ready, offline):
    hub.repositories["org/repo"] = files = ready(MODEL, HEAD)
    head = fill(cache, "Q8_0", HEAD, files[HEAD])
    offline()
    with pytest.raises(ModelError, match=f"^org/repo: the cached {HEAD} is a draft head; .*HF_HUB_OFFLINE"):
        LLM("org/repo")
    model = fill(cache, "MXFP4", MODEL, files[MODEL], default=False)
    assert (resolve("org/repo"), head.exists()) == (model, True)
    offline(False)
    assert (resolve("org/repo"), head.exists(), hub.downloads) == (model, False, [])


@pytest.fixture(scope="module")
def sensitive(tmp_path_factory):
    """A checkpoint that Q8_0 spoils, and its conversion to that."""
    (folder := tmp_path_factory.mktemp("t5") / "repo").mkdir()
    make_encoder(folder, "t5")
    convert(folder, spoiled := folder.with_name("repo-Q8_0.gguf"), "Q8_0")
    return folder, spoiled


def test_a_spoiled_default_is_converted_again_but_still_runs_offline(hub, cache, sensitive, offline, caplog):
    hub.repositories["org/repo"] = {path.name: path.read_bytes() for path in sensitive[0].iterdir()}
    old = fill(cache, "Q8_0", sensitive[1].name, sensitive[1].read_bytes())
    offline()
    assert resolve("org/repo") == old
    assert caplog.text.count("in place of the repository's default") == 1
    offline(False)
    assert (new := resolve("org/repo")).name == "repo-F16.gguf"
    hub.requests.clear()
    assert (resolve("org/repo"), resolve("org/repo:F16"), resolve("org/repo:Q8_0")) == (new, new, old)
    assert hub.requests == []


def test_a_ready_file_that_looks_like_a_spoiled_default_is_asked_about_once(hub, cache, sensitive):
    hub.repositories["org/repo"] = {sensitive[1].name: sensitive[1].read_bytes()}
    old = fill(cache, "Q8_0", sensitive[1].name, sensitive[1].read_bytes())
    assert (resolve("org/repo"), hub.downloads) == (old, [])
    hub.requests.clear()
    assert (resolve("org/repo"), hub.requests) == (old, [])


def test_a_folders_bare_name_does_not_take_its_spoiled_conversion(sensitive, tmp_path):
    folder = shutil.copytree(sensitive[0], tmp_path / "folder")
    assert resolve(f"{folder}:Q8_0").parent.name == "Q8_0"
    written = (path := resolve(folder)).stat().st_mtime_ns
    assert (path.parent.name, resolve(folder).stat().st_mtime_ns) == ("F16", written)
