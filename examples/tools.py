"""Lets the model call a Python function, and gives it the result to answer from.

python examples/tools.py --question "What is 1234 times 5678?"
"""

import argparse
from typing import Any

from forerun import LLM


def multiply(a: int, b: int) -> int:
    """Multiplies two whole numbers."""
    return a * b


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--question", default="What is 1234 times 5678?")
    args = parser.parse_args()

    messages: list[dict[str, Any]] = [{"role": "user", "content": args.question}]
    with LLM(args.model) as llm:
        # A small model seldom calls a tool unless it must. With a larger one, leave out `tool_choice`.
        reply = llm.chat(messages, tools=[multiply], tool_choice=multiply, max_tokens=128, temperature=0)
        messages.append(reply.message)
        for call in reply.tool_calls:
            result = call.run()
            print(f"{call.name}({call.arguments}) = {result}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
        # The model continues this opening, which keeps a small one from repeating its call.
        messages.append({"role": "assistant", "content": (opening := "The answer is")})
        print(opening + llm.chat(messages, tools=[multiply], max_tokens=48, temperature=0).text)


if __name__ == "__main__":
    main()
