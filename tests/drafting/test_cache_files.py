import random
import struct
import sys
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun._lookup import FileError, Table
from forerun.drafting.cache_files import CacheFile, Format, VocabularyId, merge_caches, write_cache
from forerun.drafting.tiers import Tiers
from forerun.errors import ModelError
from tests.drafting import ngram_twin as twin

VOCABULARY = VocabularyId.of(1000, b"test")

# Files in this format exist on users' disks. These bytes may never change; a new layout gets a new version.
COUNTS = {(1, 2): {5: 1, 999: 300, 3: 2}, (7,): {8: 1}, (1, 2, 3, 4): {6: 70000}, (300, 2, 1): {4: 2, 9: 2}}
VERSION_1 = bytes.fromhex(
    "46524e47 52414d89 01000000 e8030000"  # magic, version, id limit
    "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08"  # vocabulary
    "5b000000 00000000 7423e6dd 67a71203"  # size and checksum of the body, checksum of the header
    "03000000 02000000 00000000 0f000000 24000000 40000000"  # buckets, id width, directory
    "02 2c01 0200 0100 02 04 0900 02 0400 02"
    "05 0100 0200 0300 2f01 e703 2c01 0300 0200 0500 0100"
    "00 0700 01 01 0800 01"
    "0b 0100 0200 0300 0400 010000 701101 0600 701101"
    "000000"  # padding
)


def table_of(cache):
    return Table.unpack_llama_cpp(memoryview(twin.pack(cache)), VocabularyId().size, sys.maxsize)


def read(path, vocabulary=VOCABULARY):
    return twin.unpack(CacheFile(path).table(vocabulary, sys.maxsize).pack_llama_cpp())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache"


def test_version_1_is_written_and_read(path):
    write_cache(path, table_of(COUNTS), VOCABULARY, Format.FORERUN)
    assert path.read_bytes() == VERSION_1
    assert read(path) == COUNTS
    assert Tiers(1000, b"test", static=path).begin([1, 2]).followers([]) == (None, (999, 300, 303))
    assert Tiers(1000, b"test", dynamic=path).begin([300, 2, 1]).followers([]) == ((9, 2, 4, 3), None)


@st.composite
def caches(draw):
    ids = st.integers(0, draw(st.sampled_from([3, 255, 256, 70_000, 2**31 - 2])))
    counts = st.integers(1, draw(st.sampled_from([2, 300, 2**31 - 1])))
    keys = st.lists(ids, min_size=1, max_size=4).map(tuple)
    return draw(st.dictionaries(keys, st.dictionaries(ids, counts, min_size=1)))


@pytest.mark.parametrize("file_format", Format)
@given(cache=caches())
def test_counts_and_leaders_come_back(tmp_path_factory, file_format, cache):
    path = tmp_path_factory.mktemp("round-trip") / "cache"
    write_cache(path, table_of(cache), VocabularyId(), file_format)
    loaded = read(path, VocabularyId())
    assert loaded == cache
    assert all(twin.leader(loaded[key]) == twin.leader(cache[key]) for key in cache)


def test_of_repeated_keys_and_followers_the_first_is_kept(path):
    path.write_bytes(struct.pack("<11i", 1, 2, -1, -1, 3, 5, 1, 6, 2, 5, 9) + twin.pack({(1, 2): {7: 7}}))
    assert read(path) == {(1, 2): {5: 1, 6: 2}}


def test_an_empty_file_is_an_empty_cache(path):
    path.touch()
    assert read(path) == {}
    assert Tiers(1000, b"test", static=path).begin([1, 2]).draft(4) == []


GOOD = twin.pack({(1,): {2: 3}})
BAD_FILES = {
    "text": (b"Once upon a time there was a text file.\n", "is not an n-gram cache"),
    "model": (b"GGUF" + struct.pack("<IQQQ", 3, 272, 30, 20) + b"general.architecture" * 9, "is not an n-gram cache"),
    "zeros": (bytes(100), "is not an n-gram cache"),
    "cut in a key": (GOOD + GOOD[:7], r"is cut short \(the record at byte 28\)"),
    "cut in the followers": (GOOD + GOOD[:-1], "is cut short"),
    "endless followers": (GOOD + struct.pack("<5i", 1, 2, -1, -1, 2**31 - 1), "is cut short"),
    "empty key": (GOOD + twin.pack({(): {1: 1}}), "a key is not valid"),
    "gap in a key": (GOOD + twin.pack({(1, -1, 2): {1: 1}}), "a key is not valid"),
    "no followers": (GOOD + twin.pack({(4,): {}}), "a key has no followers"),
    "zero count": (GOOD + twin.pack({(4,): {1: 0}}), "a count is not positive"),
    "negative count": (GOOD + twin.pack({(4,): {1: -5}}), "a count is not positive"),
    "negative id": (GOOD + twin.pack({(4,): {-1: 1}}), "a token id is negative"),
    "large follower": (twin.pack({(4,): {1000: 1}}), "token id 1000, which is outside the vocabulary of 1000"),
    "large key": (twin.pack({(4, 5000): {1: 1}}), "token id 5000, which is outside the vocabulary of 1000"),
    "cut header": (VERSION_1[:30], "is cut short"),
    "cut body": (VERSION_1[:-1], "is cut short"),
    "longer body": (VERSION_1 + b"\0", "is damaged"),
    "changed header": (VERSION_1[:20] + b"?" + VERSION_1[21:], "header does not match its checksum"),
    "later version": (VERSION_1[:8] + b"\2" + VERSION_1[9:], "is in format version 2"),
    "no buckets": (VERSION_1[:64] + bytes(4) + VERSION_1[68:], "is damaged"),
}


@pytest.mark.parametrize("tier", ["static", "dynamic"])
@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_gets_its_name_and_the_cause(case, tier, path):
    data, cause = BAD_FILES[case]
    path.write_bytes(data)
    with pytest.raises(ModelError, match=cause) as caught:
        Tiers(1000, b"test", **{tier: path})
    assert str(caught.value).startswith(f"{path} ")


@pytest.mark.parametrize("tier", ["static", "dynamic"])
def test_a_file_for_another_vocabulary_is_refused(tier, path):
    path.write_bytes(VERSION_1)
    with pytest.raises(ModelError, match="was made for another vocabulary"):
        Tiers(1000, b"other", **{tier: path})
    write_cache(path, table_of(COUNTS), VocabularyId(), Format.FORERUN)
    with pytest.raises(ModelError, match="token id 999, which is outside the vocabulary of 999"):
        Tiers(999, b"other", **{tier: path})


def test_reading_a_whole_file_notices_any_changed_byte(path):
    for i in range(len(VERSION_1)):
        path.write_bytes(VERSION_1[:i] + bytes([VERSION_1[i] ^ 4]) + VERSION_1[i + 1 :])
        with pytest.raises(ModelError):
            read(path)


def test_damage_in_a_mapped_index_yields_only_valid_tokens(path):
    rng = random.Random(0)
    text = rng.choices(range(12), k=400)
    write_cache(path, table_of(twin.count(text)), VocabularyId.of(12, b"test"), Format.FORERUN)
    whole = path.read_bytes()
    for _ in range(150):
        data = bytearray(whole)
        for at in rng.sample(range(72, len(data)), rng.choice([1, 30, 1000])):
            data[at] = rng.choice([0, 255, rng.randrange(256)])
        path.unlink()
        path.write_bytes(data)
        history = Tiers(12, b"test", static=path).begin([])
        for token in text[:100]:
            history.extend([token])
            assert all(0 <= drafted < 12 for drafted in history.draft(4))
            if found := history.followers([])[1]:
                assert found[0] < 12
                assert 0 < found[1] <= found[2]
        with suppress(FileError):  # the checksum would refuse this first, but a file can be crafted to match it
            assert Table.unpack_index(memoryview(data)[64:], 12, sys.maxsize).id_limit() <= 12


def test_merging_adds_counts_across_formats_and_keeps_the_vocabulary(path, tmp_path):
    path.write_bytes(VERSION_1)
    other = {(1, 2): {3: 1, 4: 4}, (9, 9): {1: 1}}
    table, vocabulary = merge_caches([twin.write(tmp_path / "other", other), path, path], sys.maxsize)
    assert twin.unpack(table.pack_llama_cpp()) == twin.merge(other, COUNTS, COUNTS)
    assert vocabulary.identity == VOCABULARY.identity


def test_merging_refuses_different_vocabularies(path, tmp_path):
    path.write_bytes(VERSION_1)
    write_cache(tmp_path / "other", table_of(COUNTS), VocabularyId.of(1000, b"other"), Format.FORERUN)
    with pytest.raises(ModelError, match=r"cache and .*other were made for different vocabularies"):
        merge_caches([path, tmp_path / "other"], sys.maxsize)
