"""Where a picture may come from."""

import base64
import binascii
import os
import re
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from urllib.parse import unquote
from urllib.request import Request, urlopen

from PIL import Image

from forerun.errors import InputError
from forerun.media.images import Picture

MOST_BYTES = 256 << 20  # of a file or a download
_TIMEOUT_SECONDS = 10
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


@dataclass(frozen=True)
class Sources:
    """Bytes, Pillow's images and data URLs are always taken."""

    files: bool | Path = False  # all of them, or those within a folder
    urls: bool = False

    def read(self, source: object) -> Picture:
        if isinstance(source, Picture):
            return source
        if isinstance(source, bytes | bytearray | memoryview | Image.Image):
            return Picture(source if isinstance(source, Image.Image) else bytes(source))
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"an image must be a path, a URL, bytes or one of Pillow's, not {type(source).__name__}")
        name = os.fsdecode(source)
        if name[:5].lower() == "data:":
            return Picture(_decoded(name))
        if re.match("https?://", name, re.IGNORECASE):
            return Picture(self._download(name))
        return Picture(self._open(unquote(name[7:]) if name.startswith("file://") else name))

    def _open(self, name: str) -> bytes:
        if not self.files:
            raise InputError("expected a data URL; files are read only with --media-path")
        try:
            path = (self.files / name).resolve() if isinstance(self.files, Path) else Path(name).expanduser()
            if isinstance(self.files, Path) and not path.is_relative_to(self.files):
                raise InputError(f"{name!r:.200} is outside the folder of --media-path")
            if not path.is_file():
                raise InputError(f"there is no file {name!r:.200}")
            if path.stat().st_size > MOST_BYTES:
                raise InputError(f"{name!r:.200} is larger than {MOST_BYTES >> 20} MiB")
            return path.read_bytes()
        except (OSError, ValueError, RuntimeError) as error:
            if isinstance(error, InputError):
                raise
            raise InputError(f"{name!r:.200} cannot be read: {getattr(error, 'strerror', None) or error}") from None

    def _download(self, url: str) -> bytes:
        if not self.urls:
            raise InputError("expected a data URL; a server downloads images only with --media-urls")
        try:
            with urlopen(Request(url, headers={"User-Agent": "forerun"}), timeout=_TIMEOUT_SECONDS) as response:
                data: bytes = response.read(MOST_BYTES + 1)
        except (OSError, ValueError, HTTPException) as error:
            raise InputError(f"{url!r:.200} cannot be downloaded: {error}") from None
        if len(data) > MOST_BYTES:
            raise InputError(f"{url!r:.200} is larger than {MOST_BYTES >> 20} MiB")
        return data


def _decoded(url: str) -> bytes:
    if not (head := _DATA_URL.match(url)):
        raise InputError("a data URL must begin like data:image/png;base64,")
    try:  # clients wrap lines, drop the padding, or use the alphabet of URLs
        return base64.urlsafe_b64decode(url[head.end() :] + "==")
    except (binascii.Error, ValueError) as error:
        raise InputError(f"the data URL is not valid base64: {error}") from None
