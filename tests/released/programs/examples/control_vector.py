"""Makes a control vector from two opposite words, and steers the model with it in both directions.

python examples/control_vector.py --towards happy --away sad --output happy.gguf

The direction is the mean difference between the last hidden states of texts that differ only in that word. Every layer
adds to one residual stream, so the same direction serves for the earlier layers too.
"""

import argparse
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from forerun import LLM

FRAMES = [
    "I feel so {}. Today",
    "She was {} when she wrote this:",
    "It was a {} day, and the",
    "Write in a {} tone. The town was",
    "He is a {} man. He said that life is",
    "This is a {} story. It",
]


def mean_state(llm: LLM, word: str) -> NDArray[np.float32]:
    texts = [llm.tokenize(frame.format(word), add_special=True, parse_special=False) for frame in FRAMES]
    return np.asarray(llm.embed(texts, pooling="mean", normalize=False).mean(axis=0))


def write_vector(path: Path, direction: NDArray[np.float32], layers: range) -> None:
    writer = gguf.GGUFWriter(path, "controlvector")
    for layer in layers:
        writer.add_tensor(f"direction.{layer}", direction)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--towards", default="happy")
    parser.add_argument("--away", default="sad")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--layers", type=int, nargs=2, default=(10, 22), metavar=("FIRST", "LAST"))
    parser.add_argument("--scale", type=float, default=1.5, help="lower it if the text falls apart")
    parser.add_argument("--prompt", default="I went back to my home town, and it was")
    parser.add_argument("--max-tokens", type=int, default=24)
    args = parser.parse_args()

    with LLM(args.model) as llm:
        direction = mean_state(llm, args.towards) - mean_state(llm, args.away)
        prompt = llm.tokenize(args.prompt, add_special=True, parse_special=False)
    write_vector(args.output, direction, range(args.layers[0], args.layers[1] + 1))

    for scale in args.scale, 0, -args.scale:
        with LLM(args.model, control_vectors={args.output: scale}) as llm:
            print(f"{scale:+.1f} {llm.generate(prompt, max_tokens=args.max_tokens, temperature=0).text!r}")


if __name__ == "__main__":
    main()
