"""Pictures as people have them, decoded to upright RGB."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from hashlib import sha256

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from forerun.errors import InputError

MOST_PIXELS, LONGEST_SIDE = 80_000_000, 65_535
# Pillow reads more, but some of the others run programs or are seldom tested.
_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM"
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Picture:
    """Keeps a file's bytes, which are far fewer than its pixels. Making one reads only the header."""

    def __init__(self, source: bytes | Image.Image) -> None:
        with _explained():
            if isinstance(source, Image.Image):  # it may change, or be closed, before it is encoded
                _check(*source.size)
                _upright_rgb(source).save(copy := io.BytesIO(), "PPM")
                source = copy.getvalue()
            self._data = source
            image = self._open()
            _check(*image.size)
            # Pillow has already turned a TIFF's size.
            turned = image.format != "TIFF" and _orientation(image) in (5, 6, 7, 8)
            self.size: tuple[int, int] = image.size[::-1] if turned else image.size

    @cached_property
    def digest(self) -> bytes:
        return sha256(self._data).digest()

    def data_url(self) -> str:
        return f"data:{self._open().get_format_mimetype() or ''};base64,{base64.b64encode(self._data).decode()}"

    def pixels(self) -> Image.Image:
        """Of an animation, the first frame. What is transparent shows white."""
        with _explained():
            return _upright_rgb(self._open())

    def _open(self) -> ImageFile.ImageFile:
        Image.init()
        return Image.open(io.BytesIO(self._data), formats=[name for name in _FORMATS if name in Image.OPEN])


def _check(width: int, height: int) -> None:
    if not 0 < width * height <= MOST_PIXELS or max(width, height) > LONGEST_SIDE:
        limits = f"from 1 to {MOST_PIXELS:,} pixels, and at most {LONGEST_SIDE:,} along a side"
        raise InputError(f"the image is {width} × {height}, but may have {limits}")


def _orientation(image: Image.Image) -> int:
    """Cameras and editors write faulty EXIF beside sound pixels."""
    with suppress(Exception):
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _upright_rgb(image: Image.Image) -> Image.Image:
    image.load()
    # ImageOps.exif_transpose writes the other tags again, and fails on any that has the wrong type.
    if (turn := _TURNS.get(_orientation(image))) is not None:
        image = image.transpose(turn)
    if image.mode[0] in "IF":  # deep greys, which a conversion would clip
        image = _eight_bits(np.asarray(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bits(grey: np.ndarray) -> Image.Image:
    """A file of 32-bit numbers does not say what white is, so it is the first usual one that none exceeds."""
    grey = np.nan_to_num(grey)
    usual = [65535] if grey.itemsize == 2 else [1, 255, 65535]
    white = next((white for white in usual if grey.max() <= white), grey.max())
    return Image.fromarray(np.rint(grey.clip(0) * np.float32(255 / white)).astype(np.uint8))


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise InputError(f"it is not an image in one of the formats {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise InputError(f"the image has more than {MOST_PIXELS:,} pixels") from None
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise InputError(f"the image is damaged: {error}") from None
