"""Native n-gram tables, their two file layouts, and the drafting rule."""

from collections.abc import Sequence

from forerun.errors import InputError, ModelError

LONGEST_DRAFT: int
MAX_VOCABULARY: int

class FileError(ModelError):
    """A file's content cannot be used. The message continues a sentence that starts with the file's name."""

class ArgumentError(InputError):
    """An id lies outside the vocabulary. Nothing has changed."""

class Table:
    """Counts of the followers of keys of 1 to 4 tokens. Past `max_bytes` it forgets its rarest keys."""

    def __init__(self, max_bytes: int) -> None: ...
    def __len__(self) -> int: ...
    @staticmethod
    def unpack_index(body: memoryview, vocab_size: int, max_bytes: int, /) -> Table: ...
    @staticmethod
    def unpack_llama_cpp(file: memoryview, vocab_size: int, max_bytes: int, /) -> Table: ...
    def pack_index(self) -> bytes: ...
    def pack_llama_cpp(self) -> bytes: ...
    def merge(self, other: Table, /) -> None: ...
    def id_limit(self) -> int:
        """One more than the largest id in any key or follower."""
    @property
    def memory(self) -> int:
        """The bytes that count against the cap."""
    @property
    def forgotten_keys(self) -> int:
        """How many keys the cap has cost this table and those merged into it."""

class CorpusCounter:
    """Counts the followers of every two tokens of a text that arrives in pieces."""

    def __init__(self, max_bytes: int) -> None: ...
    def extend(self, tokens: Sequence[int], /) -> None: ...
    @property
    def table(self) -> Table: ...

class Tiers:
    def __init__(self, vocab_size: int, index_body: memoryview, dynamic: Table, keep_unsaved: bool, /) -> None:
        """Queries `index_body` in place, and takes the content out of `dynamic`."""
    def take_unsaved(self) -> Table:
        """What has been learned since the last call. Empty without `keep_unsaved`."""
    def begin(self, max_bytes: int, /) -> History: ...
    @property
    def dynamic(self) -> Table: ...

class History:
    """One request's tokens so far, as its context tier."""

    def extend(self, tokens: Sequence[int]) -> None:
        """Appends real tokens, never drafted ones."""
    def draft(self, limit: int) -> list[int]:
        """The likely next tokens by llama.cpp's rule: at most `limit`, and at most LONGEST_DRAFT."""
    def followers(self, draft: Sequence[int]) -> tuple[tuple[int, int, int, int] | None, tuple[int, int, int] | None]:
        """The most frequent token after the history and `draft`, whatever the thresholds say, in two tiers.

        For the dynamic tier's longest known key: token, count, total and key length. For the static tier: token,
        count and total. Always 0 < count <= total.
        """
    def replay(self, text: Sequence[int], limit: int) -> tuple[int, int, float]:
        """Drafts along `text` as it appends it, and returns drafted tokens, accepted tokens and seconds."""
    def finish(self) -> None:
        """Folds the context tier into the dynamic tier, and leaves the history empty."""
