import socket
import threading

import pytest
from huggingface_hub import constants

from tests.checkpoints import make_checkpoint
from tests.hub.files import Files
from tests.hub.server import Hub


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "llama.cpp"))
    for variable in "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE":
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cache" / "models"


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """huggingface_hub copies its address into several constants on import. Missing one must fail, not go online."""
    look_up = socket.getaddrinfo

    def guarded(host, *arguments, **options):
        if host != "127.0.0.1":
            pytest.fail(f"a test tried to reach {host}")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Points this process and its children at an empty hub, so that no test here reaches the real one."""
    server = Hub()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "huggingface" / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    yield server
    server.proceed.set()
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="session")
def ready(sighted):
    """Makes GGUF files, as in ready("m-Q8_0.gguf", "mmproj-F16.gguf") or ready.adapter("a.gguf")."""
    return Files(sighted("qwen2vl"))


@pytest.fixture(scope="session")
def checkpoint_files(tmp_path_factory):
    """The contents of a sharded checkpoint, by file name."""
    folder = tmp_path_factory.mktemp("sharded")
    model = make_checkpoint(folder, "llama")
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="250KB")
    return {path.name: path.read_bytes() for path in folder.iterdir()}
