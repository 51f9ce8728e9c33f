"""llama.cpp's flags that have no counterpart here. Each is answered by name.

A flag that cannot change the text gets a warning, so that scripts keep running. The others are refused.
"""

import argparse
from typing import Any

from forerun.cli.parser import Parser

# For each reason, the flags without a value and those with one.
_WITHOUT_EFFECT = {
    "whole layers go to one device; see --device and -ngl": (
        "-kvo --kv-offload -nkvo --no-kv-offload --no-host -cmoe --cpu-moe --op-offload --no-op-offload "
        "-bs --backend-sampling",
        "-ot --override-tensor -ncmoe --n-cpu-moe -sm --split-mode "
        "-ts --tensor-split -mg --main-gpu -fitt --fit-target -fitc --fit-ctx",
    ),
    "there is one attention kernel, on a paged cache": ("--swa-full", "-dt --defrag-thold -np --parallel"),
    "weights are packed as they load; see --repack": (
        "--mlock --mmap --no-mmap -dio --direct-io -ndio --no-direct-io --warmup --no-warmup",
        "",
    ),
    "every step's logits are checked": ("--check-tensors", ""),
    "all steps share -C, --prio and --poll, and the system places the threads": (
        "",
        "-Cb --cpu-mask-batch -Crb --cpu-range-batch --cpu-strict --cpu-strict-batch --prio-batch --poll-batch",
    ),
    "start forerun under numactl instead": ("", "--numa"),
    "the log has one level and one format": (
        "-v --verbose --log-verbose --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps",
        "-lv --verbosity --log-verbosity -ptc --print-token-count",
    ),
    "a draft model uses -ctk and -ctv": (
        "",
        "--spec-draft-type-k -ctkd --cache-type-k-draft --spec-draft-type-v -ctvd --cache-type-v-draft",
    ),
    "see --reasoning-format": ("--skip-chat-parsing --no-skip-chat-parsing", ""),
}
_OPTIONAL_VALUE = {
    "-fa --flash-attn": "there is one attention kernel, on a paged cache",
    "-fit --fit": "without -ngl, as many layers go to the device as fit",
    "--log-colors": "the log has one level and one format",
}
_REFUSED = {
    "-mu --model-url -dr --docker-repo -hff --hf-file": "name the model with -m FILE or -m org/repo:QUANT",
    "-hfv -hfrv --hf-repo-v -hffv --hf-file-v": "forerun makes no speech",
    "--adaptive-target --adaptive-decay": "there is no adaptive-p sampler",
    "--yarn-ext-factor": "use --rope-scaling yarn or linear",
    "--reasoning-budget --reasoning-budget-message": "use --reasoning off, or -n",
    "-cl --cache-list": "use `forerun models list`",
    "--license": "forerun has the MIT licence",
    "--completion-bash": "there is no completion script",
    "--ssl-key-file --ssl-cert-file": "there is no TLS, so put a proxy in front",
    "--usage": "use --help",
}


class _Warn(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, values: Any, flag: str | None = None) -> None:
        vars(namespace).setdefault("warnings", []).append(f"{flag} has no effect: {self.const}")


class _Refuse(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, values: Any, flag: str | None = None) -> None:
        parser.error(f"{flag} is not supported: {self.const}")


def add_foreign_options(parser: argparse.ArgumentParser) -> None:
    for reason, (switches, with_value) in _WITHOUT_EFFECT.items():
        add_idle_options(parser, switches, reason, valued=False)
        add_idle_options(parser, with_value, reason)
    for flags, reason in _OPTIONAL_VALUE.items():
        _add(parser, flags, _Warn, "?", reason)
    for flags, reason in _REFUSED.items():
        _add(parser, flags, _Refuse, "?", reason)


def add_idle_options(parser: argparse.ArgumentParser, flags: str, reason: str, *, valued: bool = True) -> None:
    """Flags that get a warning."""
    _add(parser, flags, _Warn, int(valued), reason)


def _add(parser: argparse.ArgumentParser, flags: str, action: type[argparse.Action], nargs: Any, reason: str) -> None:
    """Leaves out those that the command has given a meaning."""
    assert isinstance(parser, Parser)
    for flag in flags.split():
        if flag not in parser.flags:
            parser.add_argument(flag, action=action, nargs=nargs, const=reason, dest=flag, help=argparse.SUPPRESS)
