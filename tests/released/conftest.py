import shutil
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    """Each test works in its own copy of stored/, with the model cache that is in it."""
    folder = shutil.copytree(Path(__file__).with_name("stored"), tmp_path.resolve() / "stored")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("FORERUN_CACHE", str(folder / "hub" / "cache"))
    return folder
