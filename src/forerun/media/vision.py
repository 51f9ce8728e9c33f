"""Turns pictures into chunks of a prompt, and encodes those when the engine comes to them."""

import logging
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial, reduce

import numpy as np
from PIL import Image

from forerun.backends.encoder import Encoder
from forerun.errors import ModelError
from forerun.formats.gguf import GGUFFile
from forerun.graph.backend import BackendOptions
from forerun.graph.chunks import Chunk, content_id
from forerun.graph.ops import Floats
from forerun.media.images import Picture
from forerun.media.sources import Sources
from forerun.models import vision
from forerun.models.vision.tower import TokenLimits, View, size_of

_log = logging.getLogger(__name__)
_KEPT_BYTES = 256 << 20  # of encoded views
_MOST_CHECKED = 1024  # pictures that are remembered as sound


class Vision:
    """Its weights are loaded for the first picture. Any thread may use it."""

    def __init__(self, file: GGUFFile, options: BackendOptions, limits: TokenLimits, sources: Sources) -> None:
        self._options, self._sources = options, sources
        self.tower = vision.load(file, limits)
        self.placeholder = self.tower.placeholder
        self._programs = self.tower.programs()
        self.width = self._programs[1].output_width()
        for name in set(limits._fields) - set(self.tower.heeds):
            if getattr(limits, name):
                _log.warning("the %s tokens of an image cannot be set for this model", name)
        self._identity = b"".join(tensor.sample() for _, tensor in sorted(file.tensors.items()))
        self._identity += repr((self.tower.mean, self.tower.deviation)).encode()
        self._identity = content_id(self._identity).to_bytes(8, signed=True)
        self._thread, self._lock = ThreadPoolExecutor(1, "vision"), threading.Lock()
        self._encoded: dict[tuple[int, int], Floats] = {}  # by owner and chunk, least recently used first
        self._checked: dict[bytes, None] = {}
        self._stages: dict[tuple[bytes, View], Image.Image] = {}  # on the way to the last view, for the next tile

    def expand(self, source: object) -> list[str | Sequence[int]]:
        """The text and the cells that stand for a picture."""
        picture = self._sources.read(source)
        if picture.digest not in self._checked:
            picture.pixels()  # damage shows now, and not in the middle of a reply
            with self._lock:
                self._checked = dict.fromkeys([*self._checked, picture.digest][-_MOST_CHECKED:])
        layout = self.tower.layout(*picture.size)
        return [part if isinstance(part, str) else self._chunk(picture, part).cells() for part in layout]

    def encode(self, picture: Picture, view: View) -> Floats:
        """The rows that the text model takes. One thread calls it at a time."""
        tower, (first, second) = self.tower, self._encoders
        rows, columns = self._grid(view)
        merge, patch = tower.merge, tower.patch
        squares, windows = tower.arrange(rows, columns)
        within = np.arange(merge**2)
        row = (squares[:, None] // columns * merge + within // merge).ravel()
        column = (squares[:, None] % columns * merge + within % merge).ravel()
        pixels = np.asarray(self._view(picture, view))[: rows * merge * patch, : columns * merge * patch]
        patches = pixels.reshape(rows * merge, patch, columns * merge, patch, 3).transpose(0, 2, 4, 1, 3)[row, column]
        mean, deviation = (np.array(values, np.float32)[:, None, None] for values in (tower.mean, tower.deviation))
        values = ((patches * np.float32(1 / 255) - mean) / deviation).reshape(len(row), -1)
        places = np.stack([row * columns * merge + column, row, column], axis=1).astype(np.int32)
        features = first.run(*tower.rows(values, places), [end * merge**2 for end in windows])
        encoded: Floats = second.run(tower.merged(features))[np.argsort(squares)]
        if not np.isfinite(encoded).all():
            raise ModelError("the projector gives NaN or infinity: its file is damaged")
        return encoded

    @cached_property
    def _encoders(self) -> tuple[Encoder, Encoder]:
        (first, second), most = self._programs, self.tower.most_patches
        return Encoder(first, self._options, most), Encoder(second, self._options, most // self.tower.merge**2)

    def _grid(self, view: View) -> tuple[int, int]:
        """In tokens."""
        width, height = size_of(view)
        return height // self.tower.patch // self.tower.merge, width // self.tower.patch // self.tower.merge

    def _chunk(self, picture: Picture, view: View) -> Chunk:
        (rows, columns), key = self._grid(view), content_id(self._identity, picture.digest, repr(view).encode())
        start = partial(self._start, picture, view, key)
        return Chunk(key, rows * columns, self.tower.kind, columns * self.tower.has_grid, start)

    def _start(self, picture: Picture, view: View, key: int, owner: int) -> Future[Floats]:
        if (rows := self._recall((owner, key))) is None:
            return self._thread.submit(self._encode_once, picture, view, (owner, key))
        known = Future[Floats]()
        known.set_result(rows)
        return known

    def _encode_once(self, picture: Picture, view: View, key: tuple[int, int]) -> Floats:
        if (rows := self._recall(key)) is None:
            rows = self.encode(picture, view)
            with self._lock:
                self._encoded[key] = rows
                while sum(kept.nbytes for kept in self._encoded.values()) > max(_KEPT_BYTES, rows.nbytes):
                    del self._encoded[next(iter(self._encoded))]
        return rows

    def _recall(self, key: tuple[int, int]) -> Floats | None:
        with self._lock:
            if key in self._encoded:
                self._encoded[key] = self._encoded.pop(key)
            return self._encoded.get(key)

    def _view(self, picture: Picture, view: View) -> Image.Image:
        key, resample = (picture.digest, view[:-1]), Image.Resampling[self.tower.resample.upper()]

        def take(image: Image.Image, step: tuple[int, ...]) -> Image.Image:
            return image.resize(step, resample) if len(step) == 2 else image.crop(step)  # type: ignore[arg-type]

        image = self._stages.get(key) or reduce(take, view[:-1], picture.pixels())
        self._stages = {key: image} if len(view) > 2 else {}
        return take(image, view[-1])
