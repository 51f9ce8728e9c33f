"""What the user says about images. It does not import Pillow, which a text model need not wait for."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class MediaOptions:
    projector: Path | bool = True  # a file, or whether to take the one that comes with the model
    least_tokens: int | None = None  # of one image
    most_tokens: int | None = None
    files: bool | Path = True  # whether an image may be any file, or one within this folder
    urls: bool = True  # or be downloaded
