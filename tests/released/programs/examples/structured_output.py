"""Turns a text into a pydantic object. The object's schema decides which tokens the model may write.

python examples/structured_output.py --text "Marta Silva, 41, is a nurse in Lisbon."
"""

import argparse
import sys

from pydantic import BaseModel, Field

from forerun import LLM


class Person(BaseModel):
    name: str = Field(max_length=60)
    age: int = Field(ge=0, le=130)
    job: str = Field(max_length=60)
    city: str = Field(max_length=60)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--text", default="Marta Silva, 41, is a nurse in Lisbon.")
    args = parser.parse_args()

    # The model never sees the schema, so the request must say what is wanted.
    request = f"{args.text}\n\nGive this person's {', '.join(Person.model_fields)} as JSON."
    with LLM(args.model) as llm:
        messages = [{"role": "user", "content": request}]
        out = llm.chat(messages, json_schema=Person.model_json_schema(), max_tokens=256, temperature=0)
    if out.finish_reason != "stop":
        sys.exit(f"the reply was cut off: {out.text}")
    print(repr(Person.model_validate_json(out.text)))


if __name__ == "__main__":
    main()
