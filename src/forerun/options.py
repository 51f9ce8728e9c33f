"""How an option is declared.

A group of options is a `TypedDict` whose every key is annotated with an `Option`. Editors complete the keys, and the
checks, the command-line flags, the fields of HTTP requests and the reference tables all derive from the annotations.
A dict of options holds only those that were given, so layers of defaults combine with `|`.
"""

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from forerun.errors import InputError

Options = TypeVar("Options", bound=Mapping[str, Any])
Function = TypeVar("Function", bound=Callable[..., Any])

_WIDEST = {int: (-(2**31), 2**31 - 1), float: (-1e6, 1e6)}  # a million keeps all arithmetic on logits finite


@dataclass(frozen=True)
class Flag:
    """One way to give an option on the command line."""

    spellings: str  # separated by spaces
    parse: Callable[[str], Any] | None = None  # by default, the option's type
    metavar: str | tuple[str, ...] = ""  # with a tuple, the flag takes that many values
    help: str = ""  # by default, the option's
    repeats: bool = False  # `parse` returns a list, and each use of the flag adds to the option
    escapes: bool = False  # the value's \n and \t are expanded, unless --no-escape is given
    implies: Any = None  # the option's value when the flag has none
    takes_value: bool = True


@dataclass(frozen=True)
class Option:
    default: Any
    help: str
    flags: str | tuple[Flag, ...] = ()
    low: float | None = None
    high: float | None = None
    check: Callable[[Any], Any] | None = None  # for a type that is no scalar; returns the value's normal form
    aliases: tuple[str, ...] = ()  # further names in an HTTP request, which win over its own
    served: bool = True  # whether an HTTP request may set it
    default_text: str = ""  # for people, where the default is worked out later
    kind: Any = field(default=None, repr=False)  # the annotated type without None; `declared` fills it in

    @property
    def spelled(self) -> tuple[Flag, ...]:
        return (Flag(self.flags),) if isinstance(self.flags, str) else self.flags

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()

    @property
    def bounds(self) -> tuple[float, float]:
        low, high = _WIDEST[self.kind]
        return low if self.low is None else self.low, high if self.high is None else self.high

    @property
    def shown_default(self) -> str:
        if self.default_text or self.default is None or self.default == ():
            return self.default_text or "none"
        return ("on" if self.default else "off") if isinstance(self.default, bool) else str(self.default)

    def accept(self, name: str, value: Any) -> Any:
        """The value in its normal form. A `check` says what is wrong with "must be ...", and the name is added."""
        try:
            return (self.check or self._scalar)(value)
        except InputError as error:
            raise InputError(f"{name} {error}", field=name) from None

    def _scalar(self, value: Any) -> Any:
        if self.kind in _WIDEST:
            return number(value, *self.bounds, whole=self.kind is int)
        if self.kind is bool:
            return bool(expect(value, isinstance(value, Real) or hasattr(value, "dtype"), "True or False"))
        if self.choices:
            return expect(value, str(value).lower() in self.choices, f"one of {', '.join(self.choices)}").lower()
        return expect(value, isinstance(value, get_origin(self.kind) or self.kind), _noun(self.kind))


@cache
def declared(group: type) -> dict[str, Option]:
    """A group's options by name, with those of the groups that it extends."""
    options = {}
    for name, hint in get_type_hints(group, include_extras=True).items():
        kind, option = get_args(hint)
        if get_origin(kind) in (Union, UnionType):
            kind = Union[tuple(one for one in get_args(kind) if one is not NoneType)]  # noqa: UP007
        options[name] = replace(option, kind=kind)
    return options


def checked(group: type[Options], given: Mapping[str, Any]) -> Options:
    """The given options in their normal forms. One that is None is left out, and so has its default."""
    options = declared(group)
    if unknown := given.keys() - options.keys():
        raise InputError(f"unknown option {min(unknown)!r}; known: {', '.join(options)}")
    return cast(Options, {name: options[name].accept(name, one) for name, one in given.items() if one is not None})


def with_defaults(group: type[Options], given: Mapping[str, Any]) -> Options:
    """Every option of the group. `given` may hold others, which are left out."""
    return cast(Options, {name: given.get(name, option.default) for name, option in declared(group).items()})


def listing(group: type) -> Callable[[Function], Function]:
    """Spells out a function's `**options` for those who ask at run time, such as `help` and notebooks."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        keyword = inspect.Parameter.KEYWORD_ONLY
        listed = [inspect.Parameter(name, keyword, default=one.default) for name, one in declared(group).items()]
        function.__signature__ = signature.replace(parameters=[*own, *listed])  # type: ignore[attr-defined]
        return function

    return decorate


def expect(value: Any, sound: object, noun: str) -> Any:
    """For a `check`: the value, if it is sound."""
    if not sound:
        raise InputError(f"must be {noun}, not {value!r:.60}")
    return value


def number(value: Any, low: float, high: float, *, whole: bool) -> Any:
    sound = isinstance(value, Integral if whole else Real) and low <= value <= high  # type: ignore[operator]
    expect(value, sound, f"a {'whole ' * whole}number from {low:.10g} to {high:.10g}")
    return int(value) if whole else float(value)


def file_name(value: Any) -> Path:
    expect(value, isinstance(value, str | os.PathLike), "a file's name")
    return Path(os.path.expanduser(value))  # noqa: PTH111  (pathlib's own raises for an unknown user)


def _noun(kind: Any) -> str:
    return "a string" if kind is str else "a dict" if get_origin(kind) is Mapping else "a list"
