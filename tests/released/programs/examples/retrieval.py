"""Finds the passages of a folder's .txt and .md files that are nearest to a question, and answers it from them.

python examples/retrieval.py --folder docs --question "Which option sets the process's priority?"
"""

import argparse
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

from forerun import LLM

PASSAGE_CHARACTERS = 600


def passages_in(folder: Path) -> Iterator[tuple[Path, str]]:
    """Each paragraph with its file. A long one comes in parts."""
    for path in sorted(folder.rglob("*")):
        if path.suffix.lower() in (".txt", ".md") and path.is_file():
            for paragraph in re.split(r"\n\s*\n", path.read_text(encoding="utf-8-sig", errors="replace")):
                yield from ((path, part) for part in textwrap.wrap(paragraph, PASSAGE_CHARACTERS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--question", required=True)
    parser.add_argument("--top", type=int, default=3)
    args = parser.parse_args()

    passages = list(passages_in(args.folder))
    if not passages:
        sys.exit(f"{args.folder} has no text in .txt or .md files")
    with LLM(args.embedder) as embedder:
        texts = [args.question, *(text for _, text in passages)]
        ids = [embedder.tokenize(text, add_special=True, parse_special=False) for text in texts]
        vectors = embedder.embed(ids, truncate=True)
    cosines = vectors[1:] @ vectors[0]  # the vectors have length 1

    found = []
    for index in (-cosines).argsort()[: args.top]:
        path, text = passages[index]
        print(f"{cosines[index]:.2f} {path.relative_to(args.folder)}: {text[:70]}")
        found.append(text)

    request = "\n\n".join([*found, f"Answer from the text above, in one sentence: {args.question}"])
    with LLM(args.model) as llm:
        print(llm.chat([{"role": "user", "content": request}], max_tokens=96, temperature=0).text)


if __name__ == "__main__":
    main()
