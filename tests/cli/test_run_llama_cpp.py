"""Greedy command lines give llama-completion's stdout, on an F16 model."""

import shlex

import pytest

from forerun.backends.cpu import CpuBackend
from forerun.convert import convert
from tests.adapters import write_control_vector, write_lora

STORY = "-no-cnv -p 'Once upon a time, there was a little'"
DIALOGUE = r"-no-cnv -p 'User: Hi\nBob: Hello.\nUser: What is two plus two?\nBob: Four.\nUser:'"
COUNTING = "-no-cnv -p 'Counting: " + ", ".join(map(str, range(1, 61))) + ",'"
LOOP = "-no-cnv -p 'red fish blue fish red fish blue fish red fish'"
QUESTION = "-p 'What is 2 + 2? Answer in one word.'"

# A command line, and what is typed.
CASES = [
    (f"{STORY} -n 12", ""),
    (f"{STORY} -n 0", ""),
    (f"{STORY} -n 8 --no-display-prompt", ""),
    (r"-no-cnv -p 'a\tb\nc\x41\q' -n 6", ""),
    (r"-no-cnv -p 'a\tb\n' --no-escape -n 6", ""),
    (r"-no-cnv -p '<|im_start|>user\nSay yes.<|im_end|>\n<|im_start|>assistant\nYes' -sp -l 2+9 -n 12", ""),
    (f"{STORY} -n 20 -r ' named' -r ','", ""),
    (f"{DIALOGUE} -n 9 -r User:", ""),
    (f"{STORY} -i -n 5", "\n They went \\\nhome\n"),
    (f"{STORY} -if -n 6", " dog\n"),
    (f"{STORY} -i -n 3", " cat and a very old dog\n\n"),
    (rf"{DIALOGUE} -i -r User: --in-prefix ' ' --in-suffix '\nBob:' -n 40", "What is three plus one?\n"),
    (f"{STORY} -if --in-prefix-bos -n 5", "user\n"),
    (f"{COUNTING} -c 256 -n -2", ""),
    (f"{COUNTING} -c 256 -n 45 --context-shift", ""),
    (f"{COUNTING} -c 256 -n 45 --context-shift --keep 20", ""),
    (f"{LOOP} -n 10 --repeat-penalty 1.8 --repeat-last-n 6", ""),
    (f"{LOOP} -n 10 --frequency-penalty 0.9 --presence-penalty 0.5", ""),
    (f"{LOOP} -n 10 --dry-multiplier 0.8", ""),
    (f"{STORY} -n 8 --xtc-probability 1 --xtc-threshold 0.05", ""),
    (f"{STORY} -n 8 --typical 0.3", ""),
    (f'{STORY} -n 12 --grammar \'root ::= (" boy" | " dog") "."\'', ""),
    (f"{STORY} -n 12 -l 2+30 --grammar 'root ::= words \"s\"\nwords ::= [a-z ]+'", ""),
    (f"{STORY} -n 10 --rope-freq-base 20000 --rope-freq-scale 0.8", ""),
    (f"{STORY} -n 10 --lora-scaled {{folder}}/lora.gguf:0.7", ""),
    (f"{STORY} -n 10 --control-vector {{folder}}/vector.gguf --control-vector-layer-range 5 20", ""),
]

# A conversation is laid out otherwise than in llama-completion, but has the same replies.
CHATS = [
    (f"--jinja -st {QUESTION} -n 12", ""),
    (f"--no-jinja -st {QUESTION} -sys 'Be brief.' -sp -n 12", ""),
    (f"-st {QUESTION} --chat-template chatml -n 10", ""),
    (f"--no-jinja -st {QUESTION} --chat-template llama3 -n 6", ""),
    (f"--jinja -cnv {QUESTION} -l 2+2", "And 3 + 3?\n"),
    ("--jinja -cnv -l 2+2", "Say hello.\nSay it in French.\n"),
    ("--jinja -cnv -i -st -l 2+2", "Say hello.\nNever read.\n"),
    ("--jinja -mli -l 2+2", "Add these:\n2 and 2/\nThanks.\\\n"),
]


@pytest.fixture(scope="module")
def folder(smollm_checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("f16")
    convert(smollm_checkpoint, folder / "model.gguf", "F16")
    write_lora(folder / "lora.gguf", folder / "model.gguf", 0.07)
    write_control_vector(folder / "vector.gguf", 30, 576, 1.0)
    return folder


@pytest.fixture
def outputs(forerun, llama_cpp, folder, typed):
    def run(line, text=""):
        common = "-m", folder / "model.gguf", "-c", 512, "-t", 1, "--temp", 0, "--simple-io", "--no-warmup"
        arguments = *common, *shlex.split(line.replace("{folder}", str(folder)))
        typed(text)
        return forerun("run", *arguments).stdout, llama_cpp("completion", *arguments, "-fit", "off", typed=text).stdout

    return run


@pytest.mark.parametrize(("line", "text"), CASES, ids=[line[-50:] for line, _ in CASES])
def test_stdout_is_llama_completions(outputs, line, text):
    ours, theirs = outputs(line, text)
    assert ours == theirs


@pytest.mark.parametrize(("line", "text"), CHATS, ids=[line[-50:] for line, _ in CHATS])
def test_replies_are_llama_completions(outputs, line, text):
    ours, theirs = outputs(f"{line} --no-display-prompt", text)
    assert ours.strip() == theirs.replace(" [end of text]", "").replace("EOF by user", "").strip()
    assert ours.strip("\n> ")


def test_self_extend_differs_only_in_that_llama_cpp_turns_the_keys_the_wrong_way(outputs, monkeypatch):
    move = CpuBackend.move_cells
    monkeypatch.setattr(CpuBackend, "move_cells", lambda *given: move(*given[:-1], [-delta for delta in given[-1]]))
    ours, theirs = outputs(f"{STORY} -gan 2 -gaw 16 -n 26")
    assert ours == theirs
