"""Asks about a document. The first run saves the evaluated document, and later runs load it in place of reading it.

python examples/save_and_load.py --document LICENSE --state license.state --question "Is there a warranty?"
"""

import argparse
from pathlib import Path

from forerun import LLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--document", type=Path, required=True)
    parser.add_argument("--state", type=Path, required=True)
    parser.add_argument("--question", required=True)
    args = parser.parse_args()

    text = args.document.read_text(encoding="utf-8-sig").strip()
    with LLM(args.model) as llm, llm.context() as ctx:
        document = llm.tokenize(text, add_special=True, parse_special=False)
        question = llm.tokenize(f"\n\nQuestion: {args.question}\nAnswer:", parse_special=False)

        if args.state.exists():
            ctx.load(args.state)  # any prompt that begins alike now reuses it
        known = len(ctx.sequence(document))  # if the document has changed, only the part before the change
        out = llm.generate(document + question, max_tokens=48, temperature=0, stop="\n")
        if known < len(document):
            ctx.save(ctx.sequence(document), args.state)

    print(out.text.strip())
    print(f"{out.timings.cache_n} tokens were loaded, and {out.timings.prompt_n} evaluated")


if __name__ == "__main__":
    main()
