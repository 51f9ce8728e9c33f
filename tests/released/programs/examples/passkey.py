"""Hides a number in a text that is longer than the model was trained on, and asks for it, with self-extend.

python examples/passkey.py --tokens 10000 --group 2

The positions of each finished stretch of --width tokens are divided by --group, so that they stay among those that the
model knows. --group 1 turns that off.
"""

import argparse
import random
import sys

from forerun import LLM

OPENING = "A pass key is hidden in the text below. Find it and remember it."
FILLER = " The river runs to the sea. The hills are green. The day goes by, and night comes."
QUESTION = " What is the pass key? The pass key is"
ROOM = 128  # for the sentences that are not filler, and the answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=10_000, help="of filler")
    parser.add_argument("--group", type=int, default=2)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--seed", type=int, default=1, help="chooses the key and its place")
    args = parser.parse_args()

    choose = random.Random(args.seed)
    key = choose.randrange(10_000, 100_000)
    # Self-extend saves positions and no memory, so the context must hold every token.
    with LLM(args.model, n_ctx=args.tokens + ROOM) as llm:
        parts = [FILLER] * (args.tokens // len(llm.tokenize(FILLER)))
        parts.insert(choose.randint(0, len(parts)), f" The pass key is {key}. Remember it. {key} is the pass key.")
        prompt = OPENING + "".join(parts) + QUESTION
        out = llm.generate(prompt, max_tokens=8, temperature=0, stop=".", grp_attn_n=args.group, grp_attn_w=args.width)

    print(f"The key is {key}. After {out.timings.prompt_n} tokens, the model says {out.text.strip()!r}.")
    if str(key) not in out.text:
        sys.exit(1)


if __name__ == "__main__":
    main()
