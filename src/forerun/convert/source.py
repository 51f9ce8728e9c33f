"""What every reader of a foreign format hands to the writer."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import gguf

from forerun.convert.writing import PlannedTensor


@dataclass(frozen=True)
class Source:
    """An input that has been checked whole. No weight is read until it is written."""

    writer: gguf.GGUFWriter  # holds the metadata
    tensors: Sequence[PlannedTensor]
    files: Sequence[Path]  # never to be replaced
    outtype: str  # what `auto` stands for


def new_writer(architecture: str, kind: str, name: str) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(None, architecture)
    writer.add_type(kind)
    writer.add_name(name.encode(errors="replace").decode())  # a file's name need not be Unicode
    return writer


def files_in(folder: Path) -> list[Path]:
    """All that may belong to a checkpoint. A GGUF file beside it is an earlier result."""
    return [path for path in folder.iterdir() if path.suffix != ".gguf"]
