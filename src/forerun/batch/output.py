"""The output file, which is also the only record of a job's progress.

Results are appended as they come, and put in the input's order at the end. Ids and offsets are indexed in a temporary
database, so that memory does not grow with the rows.
"""

import codecs
import io
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic_core import from_json, to_json

from forerun.batch.record import Record, difference
from forerun.batch.results import OPENING, RECORD
from forerun.batch.rows import Row
from forerun.errors import InputError
from forerun.formats.atomic import replacing

_NAMED_DUPLICATES = 10
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE rows (line INTEGER PRIMARY KEY, custom_id TEXT, id TEXT, start INTEGER, size INTEGER);
    CREATE INDEX by_custom_id ON rows (custom_id);
"""


@contextmanager
def open_output(path: Path) -> Iterator["Output"]:
    path = path.resolve()  # a link stays a link when the file is replaced
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"another job is writing to {path}") from None
    try:
        with closing(sqlite3.connect("")) as index:
            yield Output(path, index)
    except sqlite3.OperationalError as error:
        raise InputError(f"cannot index the rows in the folder for temporary files: {error}") from None
    finally:
        with suppress(OSError):  # while it is held, so that no two jobs lock different files
            Path(lock.lock_file).unlink()
        lock.release()


class Output:
    def __init__(self, path: Path, index: sqlite3.Connection) -> None:
        self._path, self._index = path, index
        self._tidy = True  # whether the file holds only answers, as they were written
        self._records: dict[bytes, int] = {}  # of those answers, each with the first line that has it
        self.has_unrecorded = False  # answers without a record, which the first release wrote
        index.executescript(_SCHEMA)

    def expect(self, rows: Iterable[Row]) -> int:
        """Takes note of all the input's rows, and returns how many they are."""
        entries = ((row.line, row.custom_id, row.id) for row in rows)
        count = self._index.executemany("INSERT INTO rows VALUES (?, ?, ?, NULL, NULL)", entries).rowcount
        repeated = "SELECT custom_id FROM rows WHERE custom_id NOT NULL GROUP BY custom_id HAVING count(*) > 1"
        if names := self._index.execute(f"{repeated} ORDER BY min(line) LIMIT {_NAMED_DUPLICATES}").fetchall():
            more = self._index.execute(f"SELECT count(*) FROM ({repeated})").fetchone()[0] - len(names)
            listed = "; ".join(f"{name!r:.80} is on lines {self._lines_of(name)}" for (name,) in names)
            raise InputError(f"each custom_id must be unique: {listed}" + f"; and {more} more" * bool(more))
        return count

    def resume(self, model: str) -> int:
        """Finds an earlier run's answers, and returns how many. It changes nothing."""
        kept, start = 0, 0
        with self._path.open("rb") if self._path.exists() else io.BytesIO() as file:
            for number, text in enumerate(file, 1):
                line = self._line_answered(text, number, model)
                kept += line is not None
                self._tidy &= line is not None and text.startswith(OPENING) and text.endswith(b"}\n")
                self._note(line, start, len(text))
                start += len(text)
        return kept

    def begin(self, record: Record) -> None:
        """Refuses to add to answers that were made otherwise. Drops the earlier errors, to be tried again."""
        for earlier, number in self._records.items():
            if (old := from_json(earlier)) != record:
                cause = f"line {number} was answered with {difference(old, record)}"
                raise InputError(f"cannot resume {self._path}: {cause}; write to another file")
        self._path.touch()
        if not self._tidy:
            self._rewrite()

    def lacks(self, row: Row) -> bool:
        found = self._index.execute("SELECT id, start FROM rows WHERE line = ?", (row.line,)).fetchone()
        if not found or found[0] != row.id:
            raise InputError(f"line {row.line} of the input has changed since the job began: run it again to resume")
        return found[1] is None

    def add(self, row: Row, text: bytes) -> None:
        try:
            with self._path.open("ab") as file:
                self._note(row.line, file.tell(), len(text))
                file.write(text)
        except OSError as error:
            raise InputError(f"cannot write {self._path}: {error.strerror}; run the job again to resume") from None

    def finish(self) -> None:
        if lost := self._index.execute("SELECT line FROM rows WHERE start IS NULL").fetchone():
            raise InputError(f"line {lost[0]} of the input has gone since the job began: run it again to resume")
        self._rewrite()

    def _lines_of(self, custom_id: str) -> str:
        query = "SELECT line FROM rows WHERE custom_id = ? ORDER BY line LIMIT 6"
        lines = [str(line) for (line,) in self._index.execute(query, (custom_id,))]
        return ", ".join(lines[:5]) + ", ..." * (len(lines) > 5)

    def _line_answered(self, text: bytes, number: int, model: str) -> int | None:
        """The input's line that this is the answer to, or None if nothing is lost with it."""

        def refusal(cause: str) -> InputError:
            return InputError(f"cannot resume {self._path}: line {number} {cause}; remove it, or write to another file")

        if not (bare := _bare(text)):
            return None
        try:
            result = from_json(bare)
            if result["error"] and bare.startswith(OPENING):
                return None
            name, key, body = str(result["custom_id"]), result["id"], result["response"]["body"]
            answerer, record = model if isinstance(body, list) else body["model"], dict(result.get(RECORD, {}))
        except (ValueError, LookupError, TypeError):
            if not text.endswith(b"\n") and OPENING.startswith(bare[: len(OPENING)]):
                return None  # the job was killed while it wrote this
            raise refusal("is not a result of a batch job") from None
        found = self._index.execute("SELECT line, id, start FROM rows WHERE custom_id = ?", (name,)).fetchone()
        if not found or found[1] != key:
            raise refusal(f"answers a request {name!r:.80} that the input {'has changed' if found else 'lacks'}")
        if answerer != model:
            raise refusal(f"is an answer of the model {answerer!r:.80}, not {model!r}")
        self.has_unrecorded |= not record
        if record and len(self._records) < 2:  # of two, one differs from any job's
            self._records.setdefault(to_json(record), number)
        return int(found[0]) if found[2] is None else None

    def _note(self, line: int | None, start: int, size: int) -> None:
        self._index.execute("UPDATE rows SET start = ?, size = ? WHERE line = ?", (start, size, line))

    def _rewrite(self) -> None:
        """Leaves the results that are noted, in the input's order."""
        with replacing(self._path) as partial, self._path.open("rb") as old, partial.open("wb") as new:
            noted = self._index.execute("SELECT line, start, size FROM rows WHERE start NOT NULL ORDER BY line")
            for line, start, size in noted:
                old.seek(start)
                text = _bare(old.read(size)) + b"\n"
                self._note(line, new.tell(), len(text))
                new.write(text)


def _bare(text: bytes) -> bytes:
    """An editor may have saved the file, and a power cut may leave zeros at its end."""
    return text.removeprefix(codecs.BOM_UTF8).strip(b" \t\r\n\0")
