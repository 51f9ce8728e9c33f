"""A drafter that expects a known text, as when a model is asked to write out a file again with small changes.

python examples/own_drafter.py HuggingFaceTB/SmolLM2-360M-Instruct
"""

import sys
from collections.abc import Iterator, Sequence

from forerun import LLM


class ExpectedText:
    def __init__(self) -> None:
        self.expected: list[int] = []

    def propose(self, tokens: Sequence[int], limit: int) -> Iterator[tuple[int, float]]:
        """Finds the last two tokens in the expected text, and offers what follows them there."""
        for at in range(2, len(self.expected)):
            if self.expected[at - 2 : at] == list(tokens[-2:]):
                yield from ((token, 0.9) for token in self.expected[at : at + limit])
                return


def main() -> None:
    drafter = ExpectedText()
    with LLM(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-360M-Instruct", draft=drafter) as llm:
        drafter.expected = llm.tokenize("Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday.")
        out = llm.generate("The days of the week are Monday, Tuesday,", max_tokens=12, temperature=0)
    print(out.text)
    print(f"{out.timings.draft_n_accepted} of {out.timings.draft_n} drafted tokens were right")


if __name__ == "__main__":
    main()
