import gc
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun.drafting.cache_files import CacheFile, Format, VocabularyId, write_cache
from forerun.drafting.tiers import Tiers
from forerun.errors import InputError, ModelError
from tests.drafting import ngram_twin as twin

VOCABULARY = 1000, b"test"
MAX_COUNT = 2**31 - 1


def saved_counts(path):
    return twin.unpack(CacheFile(path).table(VocabularyId(), sys.maxsize).pack_llama_cpp())


def evidence(followers):
    token = twin.leader(followers)
    return token, followers[token], sum(followers.values())


@pytest.mark.parametrize("seed", range(40))
def test_drafts_and_evidence_equal_the_twins(seed, tmp_path):
    rng = random.Random(seed)
    alphabet = rng.sample(range(VOCABULARY[0]), rng.choice([2, 3, 5, 12]))  # few tokens make many ties

    def text(length):
        return rng.choices(alphabet, [2.0**-rank + 0.05 for rank in range(len(alphabet))], k=length)

    static, dynamic = twin.count(text(rng.choice([0, 10, 40, 400])), [2]), {}
    tiers = Tiers(*VOCABULARY, static=twin.write(tmp_path / "static", static))
    for _ in range(5):
        tokens = text(rng.randrange(4))
        history = tiers.begin(tokens)
        for _ in range(30):
            draft = history.draft(6)
            assert draft == twin.draft(tokens, 6, dynamic, static)

            guess = text(rng.randrange(6))
            tail = tuple(tokens + guess)[-4:]
            known = [tail[start:] for start in range(len(tail)) if tail[start:] in dynamic]
            assert history.followers(guess) == (
                (*evidence(dynamic[known[0]]), len(known[0])) if known else None,
                evidence(static[tail[-2:]]) if tail[-2:] in static else None,
            )

            more = text(rng.randrange(3))
            history.extend(more)
            tokens += more
        history.finish()
        dynamic = twin.merge(dynamic, twin.count(tokens))


followers = st.dictionaries(st.integers(0, 3), st.sampled_from([1, 1, 2, 3, 100, 200, 10**6]), min_size=1)


@given(st.dictionaries(st.sampled_from([(1,), (0, 1), (3, 0, 1), (2, 3, 0, 1)]), followers), followers)
def test_the_corpus_weighs_the_dynamic_tiers_followers_as_in_the_twin(tmp_path_factory, dynamic, in_corpus):
    folder, static = tmp_path_factory.mktemp("weights"), {(0, 1): in_corpus}
    tiers = Tiers(*VOCABULARY, static=twin.write(folder / "s", static), dynamic=twin.write(folder / "d", dynamic))
    assert tiers.begin([2, 3, 0, 1]).draft(1) == twin.draft([2, 3, 0, 1], 1, dynamic, static)


def test_a_request_starts_with_a_clean_context_tier():
    tiers = Tiers(*VOCABULARY)
    first = tiers.begin([1, 2, 3, 4, 5, 1, 2, 3])
    assert first.draft(2) == [4, 5]
    assert tiers.begin([1, 2, 3]).draft(2) == []
    first.finish()
    assert tiers.begin([1, 2, 3]).draft(2) == []  # once is enough for the context tier, but not for the dynamic
    tiers.begin([1, 2, 3, 4, 5]).finish()
    assert tiers.begin([1, 2, 3]).draft(2) == [4, 5]


def test_finishing_twice_counts_once():
    tiers = Tiers(*VOCABULARY)
    history = tiers.begin([1, 2])
    history.finish()
    history.finish()
    assert tiers.begin([1]).followers([]) == ((2, 1, 1, 1), None)


@pytest.mark.parametrize(("limit", "length"), [(-1, 0), (0, 0), (7, 7), (2**62, 1024)])
def test_an_endless_draft_stops_at_its_limit(limit, length):
    assert Tiers(*VOCABULARY).begin([5] * 6).draft(limit) == [5] * length


@pytest.mark.parametrize("token", [-1, 1000, 2**32 + 1])
def test_an_id_outside_the_vocabulary_is_refused_and_changes_nothing(token):
    history = Tiers(*VOCABULARY).begin(np.array([1, 2, 3, 4, 1, 2, 3]))
    for method in history.extend, history.followers:
        with pytest.raises(InputError, match=f"token id {token} is outside the vocabulary of 1000"):
            method([9, token])
    assert history.draft(1) == [4]


def test_a_history_outlives_its_tiers_and_their_file(tmp_path):
    path = tmp_path / "static"
    table = CacheFile(twin.write(path, {(1, 2): {3: 5}})).table(VocabularyId(), sys.maxsize)
    write_cache(path, table, VocabularyId(), Format.FORERUN)
    history = Tiers(*VOCABULARY, static=path).begin([1, 2])
    path.unlink()
    gc.collect()
    assert history.draft(4) == [3]


def test_counts_saturate_and_huge_weights_keep_their_order(tmp_path):
    dynamic = twin.write(tmp_path / "d", {(1, 2): {3: MAX_COUNT, 4: 7}, (8,): dict.fromkeys([1, 2, 3], MAX_COUNT)})
    tiers = Tiers(*VOCABULARY, static=twin.write(tmp_path / "s", {(1, 2): {4: MAX_COUNT, 3: 2**30}}), dynamic=dynamic)
    tiers.begin([1, 2, 3]).finish()
    assert tiers.begin([1, 2]).draft(1) == [3]
    assert tiers.begin([0, 8]).draft(1) == []
    tiers.save()
    assert saved_counts(dynamic)[1, 2] == {3: MAX_COUNT, 4: 7}


def test_at_its_cap_the_dynamic_tier_keeps_common_keys_and_goes_on_learning(tmp_path):
    rng, cap, path = random.Random(0), 100_000, tmp_path / "dynamic"
    tiers = Tiers(*VOCABULARY, dynamic=path, dynamic_bytes=cap)
    for _ in range(20):
        tiers.begin([1, 2, 3, 4]).finish()
    for _ in range(200):
        tiers.begin(rng.choices(range(10, 1000), k=50)).finish()
        tiers.save()
        assert CacheFile(path).table(VocabularyId(), sys.maxsize).memory <= cap
    for _ in range(3):
        tiers.begin([5, 6, 7, 8]).finish()
    assert tiers.begin([1, 2]).draft(2) == [3, 4]
    assert tiers.begin([5, 6]).draft(2) == [7, 8]


def test_at_its_cap_the_context_tier_forgets_old_text_first():
    tokens = random.Random(0).choices(range(1000), k=2000)
    history = Tiers(*VOCABULARY, context_bytes=50_000).begin(tokens)
    history.extend(tokens[-30:-26])
    assert history.draft(8) == tokens[-26:-18]
    history.extend(tokens[:4])
    assert history.draft(8) != tokens[4:12]


def test_a_dynamic_file_beyond_the_cap_is_pruned_with_a_warning(tmp_path, caplog):
    path = twin.write(tmp_path / "dynamic", {(1, 2): {3: 9}} | {(token,): {0: 1} for token in range(10, 1000)})
    assert Tiers(*VOCABULARY, dynamic=path, dynamic_bytes=5000).begin([1, 2]).draft(1) == [3]
    assert "rare keys dropped" in caplog.text


@pytest.mark.parametrize("found_in", [None, Format.FORERUN, Format.LLAMA_CPP])
def test_counts_survive_from_run_to_run_in_the_format_they_were_found_in(found_in, tmp_path):
    path, expected = tmp_path / "dynamic", {}
    if found_in:
        expected = twin.count([7, 8, 9])
        table = CacheFile(twin.write(path, expected)).table(VocabularyId(), sys.maxsize)
        write_cache(path, table, VocabularyId.of(*VOCABULARY), found_in)
    for tokens in [1, 2, 3, 1, 2, 4], [1, 2, 3, 999]:
        tiers = Tiers(*VOCABULARY, dynamic=path)
        tiers.begin(tokens).finish()
        tiers.save()
        expected = twin.merge(expected, twin.count(tokens))
    assert CacheFile(path).format == (found_in or Format.FORERUN)
    assert saved_counts(path) == expected


def test_writers_of_one_file_keep_each_others_counts_and_count_nothing_twice(tmp_path):
    path = twin.write(tmp_path / "dynamic", {(1,): {2: 5}})
    writers = [Tiers(*VOCABULARY, dynamic=path) for _ in range(4)]

    def learn_and_save(index):
        for _ in range(3):
            writers[index].begin([1, 2 + index]).finish()
            writers[index].save()
            writers[index].save()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(learn_and_save, range(4)))
    assert saved_counts(path) == {(1,): {2: 8, 3: 3, 4: 3, 5: 3}}


def test_processes_that_save_one_file_at_once_keep_all_counts(tmp_path):
    script = """
import pathlib, sys
from forerun.drafting.tiers import Tiers
tiers = Tiers(1000, b"test", dynamic=pathlib.Path(sys.argv[1]))
print(flush=True)
sys.stdin.read()
for _ in range(20):
    tiers.begin([1, 2]).finish()
    tiers.save()
"""
    command = [sys.executable, "-c", script, tmp_path / "dynamic"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as first, subprocess.Popen(command, **pipes) as second:
        assert first.stdout.readline() == second.stdout.readline() == b"\n"
        first.stdin.close()
        second.stdin.close()
    assert saved_counts(tmp_path / "dynamic") == {(1,): {2: 40}}


def test_counts_outlast_a_save_that_fails(tmp_path):
    tiers = Tiers(*VOCABULARY, dynamic=(path := tmp_path / "dynamic"))
    tiers.begin([1, 2]).finish()
    path.write_bytes(b"not a cache")
    with pytest.raises(ModelError):
        tiers.save()
    path.unlink()
    tiers.save()
    assert saved_counts(path) == {(1,): {2: 1}}


def test_saving_through_a_link_updates_its_target(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "target")
    tiers = Tiers(*VOCABULARY, dynamic=tmp_path / "link")
    tiers.begin([1, 2]).finish()
    tiers.save()
    assert saved_counts(tmp_path / "target") == {(1,): {2: 1}}


def test_paths_that_cannot_work_are_refused_at_once(tmp_path):
    with pytest.raises(ModelError, match=r"absent: No such file"):
        Tiers(*VOCABULARY, static=tmp_path / "absent")
    with pytest.raises(InputError, match=r"the folder .*absent does not exist"):
        Tiers(*VOCABULARY, dynamic=tmp_path / "absent" / "dynamic")
    with pytest.raises(InputError, match="not a regular file"):
        Tiers(*VOCABULARY, dynamic=tmp_path)


def test_a_damaged_dynamic_file_is_an_error_and_stays_as_it_is(tmp_path):
    path, data = tmp_path / "dynamic", twin.pack(twin.count([1, 2, 3]))[:-1]
    path.write_bytes(data)
    with pytest.raises(ModelError, match="cut short"):
        Tiers(*VOCABULARY, dynamic=path)
    assert path.read_bytes() == data


def test_a_kill_while_saving_leaves_the_old_file_whole(tmp_path):
    path = twin.write(tmp_path / "dynamic", {(1, 2): {3: 4}})
    script = """
import pathlib, resource, signal, sys
from forerun.drafting.tiers import Tiers
tiers = Tiers(1000, b"test", dynamic=pathlib.Path(sys.argv[1]))
tiers.begin(range(1000)).finish()
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # the kernel ends the process in the middle of the write
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
tiers.save()
"""
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGXFSZ
    assert saved_counts(path) == {(1, 2): {3: 4}}
