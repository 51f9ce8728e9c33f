"""Wrote stored/ and programs/. It runs in a checkout of the released commit, with that commit installed.

cd CHECKOUT && PYTHONPATH=.:src python PATH/write_fixtures.py OUTPUT
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from forerun import LLM
from tests.checkpoints import HYBRID, make_checkpoint
from tests.hub.server import Hub
from tests.vision_checkpoints import data_url, make_converted, picture

COMMIT = "269ab8d"
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
WINDOWED = {"head_dim": 16, "query_pre_attn_scalar": 16, "num_hidden_layers": 3}
WINDOWED |= {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
MODELS = {
    "plain": ("llama", SMALL),
    "windowed": ("gemma3", SMALL | WINDOWED),
    "hybrid": ("qwen35", HYBRID | SMALL | {"num_key_value_heads": 1, "linear_num_value_heads": 2}),
}
Q8_CACHE = {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}
# Each state's model, its length and the arguments of LLM. The window has 70 tokens, and a page 64.
STATES = {
    "plain": ("plain", 150, {}),
    "windowed": ("windowed", 350, {}),
    "hybrid": ("hybrid", 150, {}),
    "hybrid-q8_0": ("hybrid", 70, Q8_CACHE),
}
MODIFIED = 1_700_000_000  # the checkpoint's time, which git does not keep
LEFT_OUT = "images", "models"  # README.md gives the reasons


def git(*arguments):
    return subprocess.run(["git", *arguments], capture_output=True, check=True).stdout


def forerun(*arguments, **environment):
    command = [sys.executable, "-m", "forerun", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, stdin=subprocess.DEVNULL, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def write_json(path, value):
    path.write_text(json.dumps(value) + "\n")


def write_programs(folder):
    for part in "examples", "docs":
        (folder / part).mkdir()
    commands = []
    for path in map(
        Path, git("ls-tree", "-r", "--name-only", COMMIT, "README.md", "docs", "examples").decode().split()
    ):
        content = git("show", f"{COMMIT}:{path}")
        if path.suffix == ".py":
            (folder / path).write_bytes(content)
        elif path.suffix == ".md":
            blocks = [] if path.stem in LEFT_OUT else re.findall(rb"^```python\n(.*?)^```", content, re.M | re.S)
            for number, block in enumerate(blocks, 1):
                (folder / "docs" / f"{path.stem.lower()}_{number}.py").write_bytes(block)
            for block in re.findall(rb"^```sh\n(.*?)^```", content, re.M | re.S):
                commands += re.findall(rb"(?:^|&& )(forerun .*\n)", block, re.M)
    (folder / "commands.txt").write_bytes(b"".join(commands))


def write_models(folder, scratch):
    for name, (family, config) in MODELS.items():
        make_checkpoint(scratch / name, family, **config)
        forerun("convert", scratch / name, "-o", folder / f"{name}.gguf", "--outtype", "q8_0")
    make_converted(scratch / "vision", "qwen2vl", "Q8_0")
    shutil.copy(scratch / "vision" / "model.gguf", folder / "vision.gguf")
    shutil.copy(scratch / "vision" / "mmproj.gguf", folder / "mmproj.gguf")


def write_states(folder, models, text):
    for name, (model, length, arguments) in STATES.items():
        with LLM(models / f"{model}.gguf", **arguments) as llm, llm.context() as ctx:
            tokens = llm.tokenize(text)[:length]
            llm.generate(tokens, max_tokens=8, seed=1, ignore_eos=True)  # fills cells past the end of what is saved
            sequence = ctx.sequence(tokens)
            assert len(sequence) == length
            ctx.save(sequence, folder / f"{name}.state")
        write_json(folder / f"{name}.json", {"model": model, "arguments": arguments, "tokens": tokens})

    url, question = data_url(picture(56, 40)), "What is in this picture? Is there a river?"
    flags = "-m", models / "vision.gguf", "--mmproj", models / "mmproj.gguf", "--image", url, "-p", question
    forerun("run", *flags, "-st", "-n", 1, "--prompt-cache", folder / "image.state")
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    write_json(folder / "image.json", [{"role": "user", "content": content}])


def write_ngrams(folder, model, text):
    (folder / "sample.txt").write_text(text[1000:3000])
    forerun("lookup", "create", "-m", model, "-p", text[:2000], "-lcs", folder / "static.ngrams")
    for start in 1000, 1200, 1200, 1400:
        flags = "--draft", "ngram-cache", "-lcd", folder / "dynamic.ngrams", "-no-cnv", "-n", 8, "--seed", 1
        forerun("run", "-m", model, "-p", text[start : start + 400], *flags)
    for name in "static", "dynamic":
        forerun("lookup", "merge", "--format", "llama.cpp", folder / f"{name}.ngrams", folder / f"{name}.llama-cpp")

    stats = {}
    for caches in "", "-lcs static.ngrams", "-lcd dynamic.ngrams", "-lcs static.llama-cpp -lcd dynamic.llama-cpp":
        flags = [word if word.startswith("-") else folder / word for word in caches.split()]
        report = json.loads(
            forerun("lookup", "stats", "-m", model, "-f", folder / "sample.txt", "-c", 256, "--json", *flags)
        )
        stats[caches] = {key: value for key, value in report.items() if key.startswith("n_")}
    write_json(folder / "stats.json", stats)


def write_cache(folder, scratch):
    checkpoint = Path(tempfile.gettempdir(), "checkpoint")
    shutil.copytree(scratch / "plain", checkpoint)
    for path in checkpoint.iterdir():
        os.utime(path, (MODIFIED, MODIFIED))
    hub = Hub()
    hub.repositories["org/tiny"] = {path.name: path.read_bytes() for path in checkpoint.iterdir()}
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    environment = {"HF_ENDPOINT": hub.url, "HF_HOME": str(scratch / "hub"), "FORERUN_CACHE": str(folder / "cache")}
    for name in "org/tiny", "org/tiny:Q4_0", checkpoint:
        forerun("run", "-m", name, "-no-cnv", "-p", "Once", "-n", 1, **environment)
    shutil.move(checkpoint, folder / "checkpoint")


def write_batch(folder, model):
    def row(number):
        words = f"Name river number {number}."
        url, body = [
            ("chat/completions", {"messages": [{"role": "user", "content": words}], "max_tokens": 12}),
            ("completions", {"prompt": words, "max_tokens": 12}),
            ("responses", {"input": words, "max_output_tokens": 16}),
        ][number % 3]
        return {"custom_id": f"q{number}", "method": "POST", "url": f"/v1/{url}", "body": body}

    def write_rows():
        (folder / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    # q3 fails, and its owner mends it before running the job again.
    rows = [row(number) for number in range(9)]
    rows[3]["body"]["messages"] = 7
    write_rows()
    forerun("batch", "-m", model, "-i", folder / "in.jsonl", "-o", folder / "out.jsonl")
    rows[3] = row(3)
    write_rows()
    # As a kill leaves it: in the order of arrival, and with half a line.
    lines = (folder / "out.jsonl").read_bytes().splitlines(keepends=True)
    (folder / "out.jsonl").write_bytes(b"".join(lines[at] for at in (4, 0, 3, 2, 6)) + lines[1][:200])


def main():
    assert git("rev-parse", "HEAD").decode().startswith(COMMIT)
    programs, stored = (Path(sys.argv[1], name).absolute() for name in ("programs", "stored"))
    models, states, ngrams, cache, batch = (stored / name for name in ("models", "states", "ngrams", "hub", "batch"))
    for folder in programs, models, states, ngrams, cache, batch:
        folder.mkdir(parents=True)
    text = git("show", f"{COMMIT}:docs/lookup.md").decode()[600:]
    write_programs(programs)
    with tempfile.TemporaryDirectory() as scratch:
        write_models(models, Path(scratch))
        write_cache(cache, Path(scratch))
    write_states(states, models, text)
    write_ngrams(ngrams, models / "plain.gguf", text)
    write_batch(batch, models / "plain.gguf")


if __name__ == "__main__":
    main()
