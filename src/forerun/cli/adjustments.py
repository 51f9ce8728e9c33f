"""The options that change the model as it loads: adapters, rope and metadata."""

import argparse
import math
from pathlib import Path

from forerun.cli.options import at_least, list_of
from forerun.models.adjustments import Adjustments, rope_overrides

_YARN = {
    "--yarn-orig-ctx": "original_context_length",
    "--yarn-attn-factor": "yarn_attn_factor",
    "--yarn-beta-slow": "yarn_beta_slow",
    "--yarn-beta-fast": "yarn_beta_fast",
}


def _files(text: str) -> list[tuple[Path, float]]:
    return [(Path(name), 1.0) for name in text.split(",")]


def _scaled_files(text: str) -> list[tuple[Path, float]]:
    try:
        return [(Path(name), float(scale)) for name, scale in (item.rsplit(":", 1) for item in text.split(","))]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected FILE:SCALE, not {text!r}") from None


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a finite number above 0, not {text}")
    return float(text)


def _inverse(text: str) -> float:
    return 1 / _positive(text)


def _yarn(text: str) -> float:
    """0 and -1 leave the value to the model."""
    return 0 if float(text) in (0, -1) else _positive(text)


def metadata_entry(text: str) -> tuple[str, object]:
    """An argparse type for KEY=TYPE:VALUE."""
    kinds = {"int": int, "float": float, "str": str, "bool": {"true": True, "false": False}.__getitem__}
    try:
        key, typed = text.split("=", 1)
        kind, value = typed.split(":", 1)
        return key, kinds[kind](value)  # type: ignore[operator]
    except (ValueError, KeyError):
        raise argparse.ArgumentTypeError(
            f"expected KEY=TYPE:VALUE with int, float, bool or str, not {text!r}"
        ) from None


def add_adjustment_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("adapters and rope").add_argument
    for flag, dest, what in ("--lora", "lora", "LoRA adapters"), ("--control-vector", "vectors", "control vectors"):
        add(flag, dest=dest, type=_files, action="extend", default=[], metavar="FILE,...", help=what)
        add(f"{flag}-scaled", dest=dest, type=_scaled_files, action="extend", metavar="FILE:SCALE,...")
    add("--control-vector-layer-range", type=at_least(0), nargs=2, metavar=("FIRST", "LAST"))
    add("--rope-scaling", type=str.lower, choices=("none", "linear", "yarn"))
    add("--rope-freq-base", type=float, metavar="N", help="in place of the model's")
    add("--rope-freq-scale", type=float, metavar="N", help="stretches the context 1/N times")
    add("--rope-scale", dest="rope_freq_scale", type=_inverse, metavar="N", help="stretches it N times")
    for flag, key in _YARN.items():
        add(flag, dest=key, type=at_least(0) if flag.endswith("ctx") else _yarn, default=0, metavar="N")
    add("--override-kv", type=list_of(metadata_entry), action="extend", default=[], metavar="KEY=TYPE:VALUE,...")


def adjustments(args: argparse.Namespace) -> Adjustments:
    rope = rope_overrides(args.rope_scaling, args.rope_freq_base, args.rope_freq_scale)
    rope |= {f"scaling.{key}": value for key in _YARN.values() if (value := getattr(args, key))}
    return Adjustments(args.lora, args.vectors, args.control_vector_layer_range, rope, dict(args.override_kv))
