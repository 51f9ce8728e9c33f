"""Command-line flags for declared options."""

import argparse
from collections.abc import Callable, Container
from typing import Any

from forerun.cli.prompts import argument_text, expand_escapes
from forerun.errors import InputError
from forerun.options import Flag, Option, Options, checked, declared


class _Set(argparse.Action):
    """Two flags of one option are two ways to say it, so they must agree."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, value: Any, flag: str | None = None) -> None:
        value = self.const if self.nargs == 0 else value
        earlier, by = vars(namespace).setdefault("set_by", {}).get(self.dest, (None, self))
        if by is not self and getattr(namespace, self.dest) != value:
            parser.error(f"{earlier} and {flag} contradict each other")
        namespace.set_by[self.dest] = flag, self
        setattr(namespace, self.dest, value)


def add_options(parser: argparse.ArgumentParser, group: type, title: str, without: Container[str] = ()) -> Any:
    """Adds the flags of a group's options. Only those that are given get into the namespace."""
    section = parser.add_argument_group(title)
    for name, option in declared(group).items():
        for flag in () if name in without else option.spelled:
            meaning = flag.help or f"{option.help} ({option.shown_default})"
            common: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS, "help": meaning.replace("%", "%%")}
            section.add_argument(*flag.spellings.split(), **common, **_behaviour(name, option, flag))
    return section


def given_options(args: argparse.Namespace, group: type[Options]) -> Options:
    given = {name: getattr(args, name) for name, option in declared(group).items() if option.spelled and name in args}
    for name, value in given.items():
        if any(flag.escapes for flag in declared(group)[name].spelled) and getattr(args, "escape", True):
            given[name] = expand_escapes(value) if isinstance(value, str) else list(map(expand_escapes, value))
    return checked(group, given)


def parse_value(name: str, option: Option, flag: Flag, text: str) -> Any:
    """An option's value from its text. Raises InputError."""
    try:
        value = (flag.parse or (str if option.choices else option.kind))(text)
    except InputError:
        raise
    except ValueError:
        raise InputError(f"{text!r:.40} is not a {'whole ' * (int in (flag.parse, option.kind))}number") from None
    partial = value is None or flag.repeats or isinstance(flag.metavar, tuple)
    return value if partial else option.accept(name, value)


def _behaviour(name: str, option: Option, flag: Flag) -> dict[str, Any]:
    if not flag.takes_value:
        return {"action": _Set, "nargs": 0, "const": flag.implies}
    if option.kind is bool and not flag.parse:
        return {"action": argparse.BooleanOptionalAction}
    behaviour = {
        "action": "extend" if flag.repeats else _Set,
        "type": argument_type(lambda text: parse_value(name, option, flag, _text(text, flag))),
        "metavar": flag.metavar or "|".join(option.choices) or "N",
    }
    if isinstance(flag.metavar, tuple):
        return behaviour | {"nargs": len(flag.metavar)}
    return behaviour | ({} if flag.implies is None else {"nargs": "?", "const": flag.implies})


def _text(argument: str, flag: Flag) -> str:
    """A file's name may be any bytes."""
    is_name = any(word in flag.metavar for word in ("FILE", "FOLDER", "MODEL"))
    return argument if is_name else argument_text(argument, "it")


def argument_type(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse would hide the message of an InputError."""

    def parsed(text: str) -> Any:
        try:
            return parse(text)
        except InputError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parsed
