"""The chunks that a lane is about to evaluate, while their encoder makes their rows."""

from collections.abc import Iterable
from concurrent.futures import Future

from forerun.graph.chunks import Chunk
from forerun.graph.ops import Floats


class Encodings:
    def __init__(self, owner: int) -> None:
        self._owner = owner
        self._futures: dict[int, Future[Floats]] = {}  # by the chunks' ids

    def __bool__(self) -> bool:
        return bool(self._futures)

    def request(self, chunks: Iterable[Chunk]) -> list[Future[Floats]]:
        """Starts to encode these chunks, and lets go of any others."""
        started, self._futures = self._futures, {}
        for key, chunk in {chunk.id: chunk for chunk in chunks}.items():
            self._futures[key] = started.pop(key) if key in started else chunk.encode(self._owner)
        for unneeded in started.values():
            unneeded.cancel()
        return list(self._futures.values())

    def rows(self, chunk: Chunk) -> Floats:
        return self._futures[chunk.id].result()
