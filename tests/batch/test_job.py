import errno
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from filelock import FileLock

from forerun import LLM
from forerun.batch import rows as rows_module
from forerun.batch.results import RECORD
from forerun.convert import convert
from tests.batch.files import SYSTEM, answers, chat, read, row, write
from tests.checkpoints import make_checkpoint
from tests.edited_models import edited
from tests.families.classic import LONG


@pytest.fixture
def batch(forerun, tiny, tmp_path):
    def run(*flags, model=None, output="out.jsonl"):
        files = "-i", tmp_path / "in.jsonl", "-o", tmp_path / output
        return forerun("batch", "-m", model or tiny(), "-t", 1, "--json", *files, *flags)

    return run


def test_each_route_gives_what_the_library_does_in_the_order_of_the_input(batch, tiny, tmp_path):
    talk = chat(1, seed=3)
    write(
        tmp_path / "in.jsonl",
        [
            row("z", "/v1/embeddings", input=["one", "two"]),
            row("y", "/v1/completions", prompt="Once", max_tokens=9, temperature=0, stream=True),
            talk,
            row("x", "/v1/responses", input="Hi", max_output_tokens=3),
        ],
    )
    totals = json.loads(batch("--pooling", "mean").stdout)
    results = read(tmp_path / "out.jsonl")
    assert [(one["custom_id"], one["error"], one["response"]["status_code"]) for one in results] == [
        (name, None, 200) for name in ("z", "y", "row-1", "x")
    ]
    vectors, text, reply, _ = (one["response"]["body"] for one in results)
    with LLM(tiny()) as llm:
        expected = llm.embed(["one", "two"], pooling="mean").tolist()
        assert [one["embedding"] for one in vectors["data"]] == expected
        assert text["choices"][0]["text"] == llm.generate("Once", max_tokens=9, temperature=0).text
        assert reply["choices"][0]["message"]["content"] == llm.chat(**talk["body"]).text
    assert totals["answered"] == 4
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_a_models_own_sampling_is_recorded_and_never_mixed_with_other_sampling(batch, tiny, tmp_path):
    model, out = edited(tiny(), tmp_path / "model.gguf", {"general.sampling.temp": 3.0}), tmp_path / "out.jsonl"
    write(tmp_path / "in.jsonl", map(chat, range(4)))
    batch("--temp", 3, output="hot.jsonl")
    batch(model=model)
    assert answers(out) == answers(tmp_path / "hot.jsonl")
    assert "temperature at 3" in batch("--temp", 0.8, model=model).stderr

    batch(output="plain.jsonl")
    assert answers(tmp_path / "plain.jsonl") != answers(out)
    unrecorded = {key: value for key, value in read(tmp_path / "plain.jsonl")[0].items() if key != RECORD}
    write(out, [unrecorded])
    for resumed in 1, 4:
        assert json.loads(batch(model=model).stdout)["resumed"] == resumed
        assert answers(out) == answers(tmp_path / "plain.jsonl")


def test_a_job_that_began_with_the_long_rope_factors_keeps_them(batch, tmp_path):
    make_checkpoint(folder := tmp_path / "phi3", "phi3", original_max_position_embeddings=128, rope_parameters=LONG)
    convert(folder, model := tmp_path / "model.gguf", "F32")
    rows = [row(str(n), "/v1/completions", prompt=list(range(5, n)), max_tokens=4, logprobs=1) for n in (50, 60, 200)]
    write(tmp_path / "in.jsonl", rows)
    batch("-c", 256, model=model, output="long.jsonl")
    write(out := tmp_path / "out.jsonl", [{k: v for k, v in read(tmp_path / "long.jsonl")[0].items() if k != RECORD}])
    for resumed in 1, 3:
        assert json.loads(batch(model=model).stdout)["resumed"] == resumed
        assert answers(out) == answers(tmp_path / "long.jsonl")


def test_rows_without_a_seed_differ_from_each_other_but_not_from_run_to_run(batch, tmp_path):
    write(tmp_path / "in.jsonl", [chat(0) | {"custom_id": name} for name in "abc"])
    batch()
    batch("-np", 1, "--draft", "off", output="again.jsonl")
    batch("--seed", 5, output="seeded.jsonl")
    first, again, seeded = (answers(tmp_path / f"{name}.jsonl") for name in ("out", "again", "seeded"))
    assert first == again
    assert len({str(choices) for _, choices in first}) == 3
    assert len({str(choices) for _, choices in seeded}) == 1


def test_prefixes_are_evaluated_once_though_their_rows_take_turns(batch, tmp_path):
    prompts = [[5 + number % 4] * 400 + [20 + number] for number in range(12)]
    write(tmp_path / "in.jsonl", [row(str(one[-1]), "/v1/completions", prompt=one, max_tokens=1) for one in prompts])
    assert json.loads(batch("-np", 1, "-c", 512).stdout)["cached_tokens"] == 8 * 400


def test_a_bad_row_gets_an_error_with_its_line_and_the_job_goes_on(batch, tmp_path):
    cases = [
        (b'{"custom_id": "a", ', "not valid JSON"),
        (b"[" * 10_000, "not valid JSON"),
        (b'{"custom_id": "\xe9"}', "not valid UTF-8"),
        (b"[1]", "must be an object"),
        (b" " * (1 << 20) + b"{}", "more than 1048576 bytes"),
        (chat(1) | {"custom_id": 7}, "custom_id must be a string"),
        (chat(2) | {"method": "GET"}, "method must be POST"),
        (chat(3) | {"url": "/slots/0"}, "url must be one of"),
        (chat(4) | {"body": None}, "body must be an object"),
        (chat(5, messages=[]), "messages: List should have at least 1 item"),
        (chat(6, messages=[{"role": "user", "content": SYSTEM * 40}]), "maximum context length"),
    ]
    write(tmp_path / "in.jsonl", [b"", *(line for line, _ in cases), chat(7)])
    done = batch("--max-body", 1)
    *failed, last = read(tmp_path / "out.jsonl")
    assert (done.returncode, last["error"], json.loads(done.stdout)["failed"]) == (1, None, len(cases))
    assert "11 of 12 rows failed" in done.stderr
    for line, (result, (_, cause)) in enumerate(zip(failed, cases, strict=True), 2):
        assert result["error"]["line"] == line
        assert result["error"]["message"].startswith(f"line {line}: ")
        assert cause in result["error"]["message"]

    before = (tmp_path / "out.jsonl").read_bytes()
    assert json.loads(batch("--max-body", 1).stdout)["resumed"] == 1
    assert (tmp_path / "out.jsonl").read_bytes() == before


def test_duplicate_ids_are_named_before_the_model_is_looked_for(batch, tmp_path):
    write(tmp_path / "in.jsonl", [chat(1), chat(2), chat(1), chat(2) | {"url": "/"}])
    done = batch(model="absent.gguf")
    assert done.returncode == 1
    assert "'row-1' is on lines 1, 3; 'row-2' is on lines 2, 4" in done.stderr
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize("end", ["\r\n", "\r", "\n \n\n"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_bom_line_ends_and_letter_case_change_nothing(tmp_path, end, encoding):
    rows = [chat(number, user="a\u2028b") for number in range(3)]
    write(tmp_path / "clean", rows)
    loud = [one | {"method": "post", "url": "/V1/Chat/Completions/"} for one in rows]
    (tmp_path / "saved").write_bytes(end.join(json.dumps(one, ensure_ascii=False) for one in loud).encode(encoding))
    clean, saved = ([one.id for one in rows_module.read_rows(tmp_path / name, 9999)] for name in ("clean", "saved"))
    assert saved == clean


def test_standard_input_gives_the_results_of_a_file(batch, typed, tmp_path):
    write(tmp_path / "in.jsonl", [chat(1), chat(2)])
    batch()
    typed((tmp_path / "in.jsonl").read_text())
    batch("-i", "-", output="piped.jsonl")
    assert answers(tmp_path / "piped.jsonl") == answers(tmp_path / "out.jsonl") != []


def test_files_that_cannot_serve_are_refused_and_left_alone(batch, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    assert "no such file" in batch().stderr
    write(source, [chat(1)])
    assert "part of the input" in batch(output="in.jsonl").stderr
    assert "--workers needs --ray" in batch("--workers", 2).stderr
    with FileLock(tmp_path / ".out.jsonl.lock"):
        assert "another job" in batch().stderr
    target.write_text("my notes")
    assert "line 1 is not a result" in batch().stderr
    assert target.read_text() == "my notes"

    target.unlink()
    batch()
    before = target.read_bytes()
    assert "an answer of the model 'model.gguf'" in batch("--alias", "other").stderr
    write(source, [chat(1, seed=2)])
    assert "'row-1' that the input has changed" in batch().stderr
    write(source, [chat(2)])
    assert "'row-1' that the input lacks" in batch().stderr
    assert target.read_bytes() == before


def test_a_job_resumes_from_any_cut_of_its_output_and_takes_new_rows(batch, tmp_path):
    target, rows = tmp_path / "out.jsonl", [chat(number) for number in range(4)]
    write(tmp_path / "in.jsonl", rows)
    batch()
    expected, lines = answers(target), target.read_bytes().splitlines(keepends=True)
    saved = b"\xef\xbb\xbf" + lines[2].replace(b"\n", b"\r\n\r\n")
    for content, kept in [
        (lines[3] + lines[0][:5], 1),
        (lines[3] + lines[1] + lines[0][:-9] + bytes(50), 2),
        (lines[1][:-1], 1),
        (saved + lines[2], 1),
        (b"".join(lines), 4),
    ]:
        target.write_bytes(content)
        totals = json.loads(batch().stdout)
        assert (totals["resumed"], totals["answered"], answers(target)) == (kept, 4 - kept, expected)
    write(tmp_path / "in.jsonl", [chat(9), *rows])
    assert json.loads(batch().stdout)["answered"] == 1
    assert answers(target)[1:] == expected


def test_a_killed_job_resumes_with_no_row_lost_or_doubled(batch, tiny, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    write(source, [chat(number) for number in range(100)])
    flags = "-m", tiny(), "-i", source, "-o", target, "-t", "1", "-np", "2"
    with subprocess.Popen([sys.executable, "-m", "forerun", "batch", *flags]) as process:
        while process.poll() is None and not (target.exists() and target.stat().st_size > 2000):
            time.sleep(0.002)
        process.kill()
    assert 0 < json.loads(batch().stdout)["resumed"] < 100
    batch(output="fresh.jsonl")
    assert answers(target) == answers(tmp_path / "fresh.jsonl")


def test_rows_are_read_a_window_at_a_time():
    endless = (rows_module.Row(line, str(line), "/v1/completions", b"{}") for line in range(1, 10**9))
    assert next(rows_module.by_prefix(endless)).line == 1


def test_a_job_is_not_resumed_with_other_settings_or_another_model(batch, tiny, tmp_path):
    model, target = tmp_path / "model.gguf", tmp_path / "out.jsonl"
    shutil.copy(tiny(), model)
    write(tmp_path / "in.jsonl", [chat(1), chat(2) | {"url": "/"}])
    batch("--temp", 0.5, model=model)
    before = target.read_bytes()
    write(tmp_path / "in.jsonl", [chat(1), chat(2)])
    for flags, cause in [
        ([], "temperature at 0.5, and this job has the default"),
        (["--temp", 0.5, "--top-k", 3], "top_k at the default, and this job has 3"),
        (["--temp", 0.5, "-ctk", "q8_0"], "cache_type_k"),
        (["--temp", 0.5, "--chat-template", "zephyr"], "chat_template"),
    ]:
        done = batch(*flags, model=model)
        assert (done.returncode, cause in done.stderr) == (1, True), done.stderr
    shutil.copy(tiny(weights="Q4_0"), tmp_path / "other")
    (tmp_path / "other").replace(model)
    assert "another model file of the same name" in batch("--temp", 0.5, model=model).stderr
    assert target.read_bytes() == before

    done = batch("--temp", 0.5, "--top-k", 40, "--draft", "off", "-ub", 8, "-np", 1)
    assert (done.returncode, json.loads(done.stdout)["resumed"]) == (0, 1)


def test_a_full_disk_names_the_output(batch, tmp_path, monkeypatch):
    def full(path, mode="r", *arguments, **options):
        if mode == "ab":
            raise OSError(errno.ENOSPC, "No space left on device")
        return usual(path, mode, *arguments, **options)

    write(tmp_path / "in.jsonl", [chat(1)])
    usual = Path.open
    monkeypatch.setattr(Path, "open", full)
    assert f"{tmp_path / 'out.jsonl'}: No space left" in batch().stderr
