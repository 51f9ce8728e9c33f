"""Several continuations of one prompt. The prompt is evaluated once, and each step then serves them all.

python examples/continuations.py --prompt "The best thing about winter is" --count 4
"""

import argparse

import numpy as np

from forerun import LLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--prompt", default="The best thing about winter is")
    parser.add_argument("--count", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=24)
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()

    with LLM(args.model) as llm, llm.context() as ctx:
        prompt = llm.tokenize(args.prompt, add_special=True, parse_special=False)
        trunk, batch = ctx.sequence(), ctx.batch()
        batch.add(trunk, prompt)
        first = ctx.decode(batch)[trunk]
        ctx.commit(trunk, len(prompt))

        # The forks share the prompt's keys and values. Each draws its own numbers, so none depends on the others.
        rows = {ctx.fork(trunk): first for _ in range(args.count)}
        random = dict(zip(rows, np.random.default_rng(args.seed).spawn(args.count), strict=True))
        written = {seq: list[int]() for seq in rows}
        for _ in range(args.max_tokens):
            batch.clear()
            for seq, (logits,) in rows.items():
                # The largest logit after Gumbel noise is a draw from the softmax.
                token = int((logits + args.temperature * random[seq].gumbel(size=len(logits))).argmax())
                if token not in llm.end_tokens:
                    written[seq].append(token)
                    batch.add(seq, [token])
            if not len(batch):
                break
            rows = ctx.decode(batch)
            for seq in rows:
                ctx.commit(seq, 1)

        for tokens in written.values():
            print(repr(args.prompt + llm.detokenize(tokens)))


if __name__ == "__main__":
    main()
