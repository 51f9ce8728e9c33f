import csv
import io
import itertools
import json
import re

import pytest

TEXT = "Once upon a time there was a little engine that ran along the river, and then the others ran after it. " * 9
NAMES = ["Anna", "the miller", "Tom", "an old owl"]
PLACES = ["river", "mill, by the bridge", "station"]
ENDINGS = ["ran home.", " rang the bell twice.", "ran after the other engines.", "asks a question"]
HELLASWAG = [
    line
    for index, (name, place) in enumerate(itertools.product(NAMES, PLACES))
    for line in (
        f"Walking: {name} came to the {place} and",
        str(index % 4),
        *(f"{end}{index * '!'}" for end in ENDINGS),
    )
]
WINOGRANDE = [
    [str(index), f"{one} met {other} at the {PLACES[index % 3]} since _ was late.", one, other, str(index % 2 + 1)]
    for index, (one, other) in enumerate(itertools.permutations(NAMES, 2))
]


def as_csv(rows, **layout):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | layout).writerows(rows)
    return text.getvalue()


def numbers(text):
    return [float(number) for number in re.findall(r"-?\d+\.?\d*", text)]


def table(text):
    return [numbers(line) for line in text.splitlines() if re.match(r"\d+\t", line)]


@pytest.fixture
def tasks(forerun, tiny, tmp_path):
    def score(mode, text, *options):
        (tmp_path / "tasks").write_bytes(text.encode())
        return forerun("perplexity", "-m", tiny("llama", "F32"), "-f", tmp_path / "tasks", f"--{mode}", *options)

    return score


@pytest.mark.parametrize(
    ("mode", "text", "count"),
    [
        ("hellaswag", "\n".join(HELLASWAG), 400),
        ("hellaswag", "\n".join(HELLASWAG), 5),
        # llama.cpp loses a last task that no blank line follows.
        ("winogrande", as_csv(WINOGRANDE) + "\n", 0),
        ("winogrande", as_csv(WINOGRANDE) + "\n", 7),
    ],
    ids=["hellaswag", "hellaswag-5", "winogrande", "winogrande-7"],
)
def test_tasks_are_drawn_and_scored_as_by_llama_cpp(tasks, llama_cpp, mode, text, count):
    ours = tasks(mode, text, f"--{mode}-tasks", count)
    rows = table(ours.stdout)
    assert len(rows) == min(count or 12, 12)
    assert 0 < rows[-1][1] < 100
    theirs = table(llama_cpp(*ours.args, until=f"\n{len(rows)}\t").stdout)
    if theirs[-2] == theirs[-1]:  # its logging thread races with its exit, and may write the last line twice
        theirs.pop()
    assert rows == [pytest.approx(row, abs=5e-3) for row in theirs]
    figures = json.loads(tasks(mode, text, f"--{mode}-tasks", count, "--json").stdout)
    assert (figures["tasks"], 100 * figures["accuracy"]) == pytest.approx(theirs[-1][:2], abs=1e-3)


@pytest.mark.parametrize("sentence", ["It was _.", "_ ran.", "The one who ran along the river was _"])
def test_a_choice_at_either_end_scores_the_same_in_both_orders(tasks, sentence):
    rows = [["0", sentence, "Tom", "an old owl", "1"], ["1", sentence, "an old owl", "Tom", "2"]]
    first, second = table(tasks("winogrande", as_csv(rows)).stdout)
    assert first[2:4] == second[3:1:-1]
    assert max(first[2:4]) < 0


@pytest.mark.parametrize(
    ("mode", "saved"),
    [
        ("hellaswag", "\ufeff" + "\r\n".join(HELLASWAG) + "\r\n\r\n"),
        ("hellaswag", "\n" + "".join(line + "\n" + " \n" * (at % 6 == 5) for at, line in enumerate(HELLASWAG))),
        ("winogrande", "\ufeff" + as_csv(WINOGRANDE, quoting=csv.QUOTE_ALL, lineterminator="\r\n\r\n") + ",,,,"),
        ("winogrande", "index;text;a;b;right\n" + as_csv(([*row, ""] for row in WINOGRANDE), delimiter=";")),
        ("winogrande", "Answer, option2, option1, sentence\n" + as_csv(row[:0:-1] for row in WINOGRANDE)),
    ],
    ids=["windows", "spaced", "spreadsheet", "header", "reordered"],
)
def test_tasks_as_people_save_them_give_the_same_result(tasks, mode, saved):
    clean = tasks(mode, "\n".join(HELLASWAG) if mode == "hellaswag" else as_csv(WINOGRANDE)).stdout
    assert (tasks(mode, saved).stdout, len(table(clean))) == (clean, 12)


@pytest.mark.parametrize(
    ("mode", "text", "options", "cause"),
    [
        ("hellaswag", "\n\n", "", "holds no tasks"),
        ("hellaswag", "\n".join(HELLASWAG[:3] + HELLASWAG[4:]), "", "line 8 must be the number of a task's ending"),
        ("hellaswag", "\n".join(HELLASWAG[:10]), "", "the task at line 7 has 4 lines"),
        ("hellaswag", "\n".join(HELLASWAG[:6]), "-c 8", "the task at line 1 has 38 tokens"),
        ("hellaswag", "", "--chunks 1", "--chunks does not go with"),
        ("winogrande", "", "--hellaswag-tasks 1", "--hellaswag-tasks does not go with"),
        ("winogrande", "\n0,a _ b,x,y,3", "", "line 2 must have the answer 1 or 2, not '3'"),
        ("winogrande", "0,a b,x,y,1", "", "line 1 has no _"),
        ("winogrande", "0,a _ b,,y,1", "", "line 1 has an empty choice"),
        ("winogrande", "0,_,x,y,1", "", "line 1 is too short"),
        ("winogrande", "0|a _ b|x|y|1", "", "line 1 must have 5 fields, but has 1"),
        ("winogrande", "0,a _, b,x,y,1", "", "but has 6"),
        ("kl-divergence", "", "", "name it with --kl-divergence-base"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_one_line(tasks, mode, text, options, cause):
    result = tasks(mode, text, *options.split())
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert cause in result.stderr


@pytest.mark.parametrize("writer", ["forerun", "llama.cpp"])
def test_either_tool_reads_the_others_logits_and_reports_the_same(forerun, llama_cpp, tiny, tmp_path, writer):
    # The vocabulary's size is odd, so that rows are padded.
    base, other = (tiny("llama", "F32", vocab_size=321, rms_norm_eps=epsilon) for epsilon in (1e-5, 0.1))
    save = forerun if writer == "forerun" else llama_cpp
    save("perplexity", "-m", base, "-p", TEXT, "-c", 96, "--chunks", 3, "--save-all-logits", tmp_path / "logits")
    arguments = "perplexity", "-m", other, "-c", 96, "--kl-divergence-base", tmp_path / "logits", "--kl-divergence"
    ours, theirs = forerun(*arguments).stdout, llama_cpp(*arguments, until="Same top p:").stdout
    theirs = theirs[theirs.index("chunk  ") :].strip()
    assert re.sub(r"[-\d ]+", "", ours.strip()) == re.sub(r"[-\d ]+", "", theirs)
    assert numbers(ours) == pytest.approx(numbers(theirs), rel=0.01, abs=0.02)
    figures = json.loads(forerun(*arguments, "--json").stdout)
    assert figures["kl_divergence"]["value"] == pytest.approx(numbers(theirs.split("Mean    KLD:")[1])[0], rel=0.01)


def test_a_model_does_not_diverge_from_itself(forerun, tiny, tmp_path):
    arguments = "perplexity", "-m", tiny(), "--kl-divergence-base", tmp_path / "logits", "--json", "--chunks", 2
    plain = json.loads(forerun(*arguments, "-p", "~" * 1900, "-c", 600).stdout)
    figures = json.loads(forerun(*arguments, "--kl-divergence").stdout)
    assert (figures["perplexity"]["value"], figures["scored"]) == (pytest.approx(plain["perplexity"]), plain["scored"])
    assert (figures["kl_divergence"]["value"], figures["same_top"]["value"]) == pytest.approx((0, 1), abs=1e-4)


def test_a_wrong_file_of_logits_is_refused_and_never_replaces_another(forerun, tiny, tmp_path):
    path = tmp_path / "logits"
    save = "perplexity", "-m", tiny(), "-p", TEXT, "-c", 16, "--chunks", 1, "--save-all-logits", path
    forerun(*save)
    whole = path.read_bytes()
    for model, data, cause in (
        (tiny("llama", "F32", vocab_size=321, rms_norm_eps=1e-5), whole, "a vocabulary of 320 tokens, but"),
        (tiny(), whole[:-1], "is cut short"),
        (tiny(), whole[:8] + b"\xff" * 4 + whole[12:], "its header gives 1 chunks of -1"),
        (tiny(), whole[:20] + b"\xff" * 4 + whole[24:], "a token outside its vocabulary"),
        (tiny(), whole[:84] + b"\xff" * 4 + whole[88:], "chunk 1 does not hold log-probabilities"),
        (tiny(), TEXT.encode(), "is not a file of logits"),
    ):
        path.write_bytes(data)
        assert cause in forerun("perplexity", "-m", model, "--kl-divergence-base", path, "--kl-divergence").stderr
    assert "choose another name" in forerun(*save).stderr
    assert path.read_text() == TEXT
