import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from forerun.convert import convert
from forerun.errors import ModelError
from forerun.formats.gguf import GGUFFile


class Folder:
    """A checkpoint that a test may change before converting it."""

    def __init__(self, path):
        self.path, self.outfile = path, path.parent / "model.gguf"

    def edit(self, name, **changes):
        file = self.path / name
        file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))

    def edit_tensors(self, changes):
        """None removes a tensor."""
        tensors = load_file(self.path / "model.safetensors") | changes
        save_file({name: t for name, t in tensors.items() if t is not None}, self.path / "model.safetensors")

    def convert(self, outtype="F32"):
        convert(self.path, self.outfile, outtype)
        return GGUFFile(self.outfile)

    def refusal(self, outtype="F32"):
        """The one-line message of a conversion that fails and leaves nothing behind."""
        with pytest.raises(ModelError) as caught:
            self.convert(outtype)
        assert list(self.path.parent.iterdir()) == [self.path]
        assert "\n" not in str(caught.value)
        return str(caught.value)


@pytest.fixture(scope="session")
def saved_llama(tmp_path_factory):
    from tests.checkpoints import make_checkpoint  # transformers rules out tokenizers 1.x, which some tests run under

    path = tmp_path_factory.mktemp("llama")
    make_checkpoint(path, "llama")
    return path


@pytest.fixture
def llama(saved_llama, tmp_path):
    return Folder(shutil.copytree(saved_llama, tmp_path / "checkpoint"))


@pytest.fixture
def empty(tmp_path):
    return Folder(tmp_path / "checkpoint")
