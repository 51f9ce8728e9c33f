"""Fills the gap that <FILL> marks in a source file. It takes a code model that was trained to fill in the middle.

python examples/infill.py --file unfinished.py
"""

import argparse
import sys
from pathlib import Path

from forerun import LLM

GAP = "<FILL>"
# What each family puts before the prefix, before the suffix, and before the middle.
MARKS = [
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Refact
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek Coder
]


def infill_prompt(llm: LLM, prefix: str, suffix: str) -> list[int]:
    for spellings in MARKS:
        match [llm.tokenize(spelling) for spelling in spellings]:
            case [[before], [after], [middle]]:  # the vocabulary has one token for each
                start = llm.tokenize("", add_special=True)  # BOS, if the model wants it
                head, tail = (llm.tokenize(text, parse_special=False) for text in (prefix, suffix))
                return [*start, before, *head, after, *tail, middle]
    sys.exit("this model has no tokens for filling in the middle")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="Qwen/Qwen2.5-Coder-0.5B")
    parser.add_argument("--file", type=Path, required=True)
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()

    prefix, gap, suffix = args.file.read_text(encoding="utf-8-sig").partition(GAP)
    if not gap:
        sys.exit(f"{args.file} has no {GAP}")
    with LLM(args.model) as llm:
        out = llm.generate(infill_prompt(llm, prefix, suffix), max_tokens=args.max_tokens, temperature=0)
    print(prefix + out.text + suffix, end="")
    if out.finish_reason == "length":
        print(f"the middle was cut off after {len(out.tokens)} tokens", file=sys.stderr)


if __name__ == "__main__":
    main()
