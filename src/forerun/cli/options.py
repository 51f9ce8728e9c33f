"""Options that several commands share, in llama.cpp's spellings."""

import argparse
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from forerun.graph.backend import BackendOptions

_CONTEXT_STEP = 256

Item = TypeVar("Item")


def at_least(lowest: int) -> Callable[[str], int]:
    """An argparse type for whole numbers from `lowest` up."""

    def integer(text: str) -> int:
        if int(text) < lowest:
            raise argparse.ArgumentTypeError(f"must be at least {lowest}, not {text}")
        if int(text) >= 2**31:
            raise argparse.ArgumentTypeError(f"{text} is too large")
        return int(text)

    return integer


def rounded_context(size: int) -> int:
    """What llama.cpp makes of `-c`."""
    return -(-size // _CONTEXT_STEP) * _CONTEXT_STEP


def list_of(item: Callable[[str], Item]) -> Callable[[str], list[Item]]:
    """An argparse type for values that are joined by commas."""

    def values(text: str) -> list[Item]:
        return [item(part) for part in text.split(",")]

    return values


def _layer_count(text: str) -> int:
    """llama.cpp spells `auto` as -1 too, and `all` as -2."""
    number = {"auto": "-1", "all": "-2"}.get(text.lower(), text)
    if not number.removeprefix("-").isdecimal() or len(number) > 9 or int(number) < -2:
        raise argparse.ArgumentTypeError(f"must be a number of layers, all or auto, not {text:.40}")
    return sys.maxsize if int(number) == -2 else int(number)


class _ListDevices(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        from forerun.backends.choice import list_devices

        for device in list_devices():
            print(f"{device} ({device.memory >> 20:,} MiB, {device.handle.platform.name.strip()})")
        parser.exit()


def add_model_option(parser: argparse.ArgumentParser, *, required: bool = True, several: bool = False) -> None:
    parser.add_argument(
        *("-m", "--model", "-hf", "-hfr", "--hf-repo"),
        required=required,
        action="append" if several else "store",
        help="a GGUF file, a Hugging Face folder, or org/repo[:QUANT]" + "; repeatable" * several,
    )


def add_backend_options(parser: argparse.ArgumentParser, *, several: bool = False, required: bool = True) -> None:
    """The model, and what `backend_options` reads. With `several`, the model and the threads are lists."""
    add_model_option(parser, required=required, several=several)
    threads = list_of(at_least(-1)) if several else at_least(-1)
    add = parser.add_argument_group("engine").add_argument
    add("-t", "--threads", type=threads, default="-1", metavar="N", help="default: the cores that we may use")
    add("-tb", "--threads-batch", type=at_least(-1), default=-1, metavar="N", help="threads for prompts (as -t)")
    add("--poll", type=int, choices=range(101), default=50, metavar="0..100", help="busy waiting, in 10 µs (50)")
    add("-ub", "--ubatch-size", type=at_least(1), default=512, metavar="N", help="most tokens in a step (512)")
    add("-b", "--batch-size", type=at_least(1), default=2048, metavar="N", help="a further cap on -ub (2048)")
    for flag, part in ("k", "keys"), ("v", "values"):
        spellings = f"-ct{flag}", f"--cache-type-{flag}"
        add(*spellings, type=str.lower, choices=("f32", "f16", "q8_0"), default="f16", help=f"cached {part} (f16)")
    add("-cram", "--cache-ram", type=at_least(1), metavar="MiB", help="cap on the KV pool (half of free memory)")
    add(
        "--repack",
        action=argparse.BooleanOptionalAction,
        help="keep the weights in memory in the kernels' layout (default: as many as fit)",
    )
    add("-dev", "--device", metavar="NAME", help="opencl or opencl:N, to run layers there (none)")
    layers = "-ngl", "--gpu-layers", "--n-gpu-layers"
    add(
        *layers,
        type=_layer_count,
        metavar="N",
        help="layers on the device: a number, all, or auto for what fits (auto)",
    )
    add("--list-devices", action=_ListDevices, nargs=0, help="list the OpenCL devices, and exit")
    add("-nr", action="store_false", dest="repack", default=None, help=argparse.SUPPRESS)


def backend_options(args: argparse.Namespace, n_ctx: int) -> "BackendOptions":
    from forerun.graph.backend import BackendOptions

    return BackendOptions(
        n_ctx=n_ctx,
        step_rows=min(args.ubatch_size, args.batch_size),
        threads=args.threads if args.threads > 0 else None,
        batch_threads=args.threads_batch if args.threads_batch > 0 else None,
        spin_microseconds=10 * args.poll,
        key_type=args.cache_type_k,
        value_type=args.cache_type_v,
        cache_bytes=args.cache_ram and args.cache_ram << 20,
        repack=args.repack,
        device=args.device,
        device_layers=args.gpu_layers,
    )
