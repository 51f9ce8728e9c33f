"""Greedy decoding on the low-level interface, which shows how sure the model was of each token.

python examples/own_loop.py --prompt "The capital of France is"
"""

import argparse

import numpy as np

from forerun import LLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--max-tokens", type=int, default=16)
    args = parser.parse_args()

    written: list[int] = []
    with LLM(args.model) as llm, llm.context() as ctx:
        seq, batch = ctx.sequence(), ctx.batch()
        tokens = llm.tokenize(args.prompt, add_special=True, parse_special=False)
        for _ in range(args.max_tokens):
            batch.clear()
            batch.add(seq, tokens, output="last")
            logits = ctx.decode(batch)[seq][-1]
            ctx.commit(seq, len(tokens))  # until now, the step could have been dropped

            token = int(logits.argmax())
            if token in llm.end_tokens:
                break
            print(f"{1 / np.exp(logits - logits[token]).sum():4.0%} {llm.detokenize([token])!r}")
            written.append(token)
            tokens = [token]
        print(args.prompt + llm.detokenize(written))


if __name__ == "__main__":
    main()
