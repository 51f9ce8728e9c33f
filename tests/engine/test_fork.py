"""In a forked child, a model works or says at once that it cannot."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from forerun import LLM, ForerunError
from forerun.backends.cpu import CpuBackend
from tests.vision_checkpoints import asking, picture

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]

OPTIONS = {"seed": 3, "max_tokens": 12, "ignore_eos": True}


def in_a_child(function):
    """The repr of what it returns, or the message of the error that it raises."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os.write(writing, repr(function()).encode())
        except ForerunError as error:
            os.write(writing, str(error).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        answer = pipe.read()
    assert os.waitpid(child, 0)[1] == 0
    return answer


@pytest.fixture(params=["text", "image", "t5"])
def ask(request, tiny, sighted, encoder):
    """Makes a function that asks a new model something that depends on a number."""

    def load():
        if request.param == "image":
            llm = LLM(sighted(), threads=3)
            return lambda number: llm.chat(asking(picture(45, 83, number), "?"), **OPTIONS).tokens
        llm = LLM(tiny() if request.param == "text" else encoder("t5"), threads=3)
        return lambda number: llm.generate([5 + number] * 40, **OPTIONS).tokens

    return load


def test_an_idle_model_works_in_the_child(ask):
    (inherited := ask())(1)
    assert in_a_child(lambda: inherited(2)) == repr(inherited(2))


def test_a_model_that_another_thread_was_running_raises(ask, monkeypatch):
    inherited, expected = ask(), ask()(1)
    run, inside, go_on = CpuBackend.run, threading.Event(), threading.Event()

    def held(backend, batch, **names):
        if not inside.is_set():  # the first step, which is the encoder's if there is one
            inside.set()
            go_on.wait(120)
        return run(backend, batch, **names)

    monkeypatch.setattr(CpuBackend, "run", held)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(inherited, 1)
        assert inside.wait(60)
        try:
            assert "forked while another thread used this model" in in_a_child(lambda: inherited(2))
            assert in_a_child(lambda: ask()(1)) == repr(expected)
        finally:
            go_on.set()
        assert running.result() == expected


def test_a_child_saves_none_of_its_parents_n_gram_counts(tiny, tmp_path):
    for children in 0, 2:
        with LLM(tiny(), lookup_cache_dynamic=tmp_path / str(children)) as llm:
            llm.generate([5, 6, 7, 8] * 5, **OPTIONS)
            assert [in_a_child(llm.close) for _ in range(children)] == ["None"] * children
    assert (tmp_path / "2").read_bytes() == (tmp_path / "0").read_bytes()


@pytest.mark.slow
def test_forks_at_any_moment_of_a_generation(tiny):
    llm, stop = LLM(tiny(), threads=3), threading.Event()
    expected = repr(llm.generate([6], **OPTIONS).tokens)

    def generate():
        while not stop.is_set():
            llm.generate([5], **OPTIONS)

    with ThreadPoolExecutor(2) as pool:
        running = [pool.submit(generate) for _ in range(2)]
        try:
            answers = {in_a_child(lambda: llm.generate([6], **OPTIONS).tokens) for _ in range(20)}
        finally:
            stop.set()
    assert [one.result() for one in running] == [None, None]
    assert all(answer == expected or "load it again" in answer for answer in answers)
