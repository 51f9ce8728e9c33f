"""argparse, with llama.cpp's habits."""

import argparse
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

_FLAG = re.compile(r"-\S+")
_PREFIX = "LLAMA_ARG_"
# A variable is named for its flag, but for these.
_IRREGULAR = {
    "BATCH": "--batch-size",
    "UBATCH": "--ubatch-size",
    "ROPE_SCALING_TYPE": "--rope-scaling",
    "N_PARALLEL": "--parallel",
    "ENDPOINT_METRICS": "--metrics",
    "ENDPOINT_SLOTS": "--slots",
    "NO_ENDPOINT_SLOTS": "--no-slots",
    "THINK": "--reasoning-format",
    "THINK_BUDGET": "--reasoning-budget",
    "THINK_BUDGET_MESSAGE": "--reasoning-budget-message",
    "MODEL_DRAFT": "--spec-draft-model",
    "SPEC_DRAFT_CACHE_TYPE_K": "--spec-draft-type-k",
    "SPEC_DRAFT_CACHE_TYPE_V": "--spec-draft-type-v",
}
_TRUTHS = {
    **dict.fromkeys(("on", "enabled", "true", "1"), True),
    **dict.fromkeys(("off", "disabled", "false", "0"), False),
}


class Parser(argparse.ArgumentParser):
    """A flag may be spelled with underscores, its value may begin with a dash, and a variable may stand in for it."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self.flags: dict[str, argparse.Action] = {}
        self.reads_environment, options["allow_abbrev"] = False, False
        super().__init__(*args, **options)

    def add_argument(self, *args: Any, **options: Any) -> argparse.Action:
        return self._recording(super().add_argument)(*args, **options)

    def add_argument_group(self, *args: Any, **options: Any) -> Any:
        return self._watched(super().add_argument_group(*args, **options))

    def add_mutually_exclusive_group(self, **options: Any) -> Any:
        return self._watched(super().add_mutually_exclusive_group(**options))

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words, given = self._normalised(args)
        inherited, taken, warnings = self._environment(given) if self.reads_environment else ([], set(), [])
        parsed, rest = super().parse_known_args([*inherited, *words], namespace)
        if self.reads_environment:
            parsed.inherited = taken
            vars(parsed).setdefault("warnings", []).extend(warnings)
        if isinstance(getattr(parsed, "words", None), list):  # argparse takes only the first run of them
            end = rest.index("--") if "--" in rest else len(rest)
            parsed.words += [word for word in rest[:end] if not _FLAG.fullmatch(word)] + rest[end + 1 :]
            rest = list(filter(_FLAG.fullmatch, rest[:end]))
        return parsed, rest

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")

    def _watched(self, group: Any) -> Any:
        group.add_argument = self._recording(group.add_argument)
        return group

    def _recording(self, add: Callable[..., argparse.Action]) -> Callable[..., argparse.Action]:
        def record(*args: Any, **options: Any) -> argparse.Action:
            action = add(*args, **options)
            self.flags |= dict.fromkeys(action.option_strings, action)
            return action

        return record

    def _normalised(self, args: Sequence[str]) -> tuple[list[str], set[str]]:
        """The words as argparse wants them, and the destinations that they set."""
        words, given, rest, from_stdin = list[str](), set[str](), iter(args), 0
        for word in rest:
            if word == "--":
                return [*words, word, *rest], given
            spelled, equals, value = word.partition("=")
            if not (action := self.flags.get(flag := spelled.replace("_", "-"))):
                words.append(word)
                continue
            given.add(action.dest)
            if not equals and action.nargs in (None, 1) and (following := next(rest, None)) is not None:
                equals, value = "=", following
            from_stdin += value == "-" and (action.type is Path or action.metavar == "FILE")
            attached = value.startswith("-") and value != "--"
            words += [flag] if not equals else [f"{flag}={value}"] if attached or "=" in word else [flag, value]
        if from_stdin > 1:
            self.error("standard input can be read only once, so only one file may be given as -")
        return words, given

    def _environment(self, given: set[str]) -> tuple[list[str], set[str], list[str]]:
        """The words that llama.cpp's variables stand for, their destinations, and warnings. A flag wins over them."""
        words, taken, warnings = list[str](), set[str](), list[str]()
        for name, value in sorted(os.environ.items()):
            if not name.startswith(_PREFIX) or not value:
                continue
            short = name.removeprefix(_PREFIX)
            flag = _IRREGULAR.get(short, "--" + short.lower().replace("_", "-"))
            if not (action := self.flags.get(flag)):
                warnings.append(f"{name} has no effect: this command has no {flag}")
            elif action.dest not in given:
                words += self._switch(name, flag, value) if action.nargs == 0 else [f"{flag}={value}"]
                taken.add(action.dest)
        return words, taken, warnings

    def _switch(self, name: str, flag: str, value: str) -> Iterator[str]:
        if flag.startswith("--no-"):  # llama.cpp does not look at the value of these
            yield flag
        elif (wanted := _TRUTHS.get(value.lower())) is None:
            self.error(f"{name} must be one of {', '.join(_TRUTHS)}, not {value!r:.40}")
        elif wanted or (flag := f"--no-{flag[2:]}") in self.flags:
            yield flag


class ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        from importlib.metadata import version

        print("forerun", version("forerun"))
        parser.exit()


def add_version_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--version", action=ShowVersion, nargs=0, help="show the version and exit")
