"""The options that give a command its text, with llama.cpp's rules for files and escapes."""

import argparse
import io
import logging
import os
import re
import stat
import sys
from contextlib import suppress
from pathlib import Path

from forerun.formats import text as text_files

log = logging.getLogger(__name__)

_ESCAPE = re.compile(r"""(?:\\x[0-9a-fA-F]{2})++|\\([nrt'"\\])""")
_NAMED = {"n": "\n", "r": "\r", "t": "\t"}


def add_prompt_options(parser: argparse.ArgumentParser, *, binary: bool = False, escape: bool = True) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("-p", "--prompt", metavar="TEXT", help="the text")
    source.add_argument("-f", "--file", type=Path, help="a file that holds the text; - is standard input")
    if binary:
        source.add_argument("-bf", "--binary-file", type=Path, metavar="FILE", help="the same, read byte for byte")
    parser.add_argument(
        "-e",
        "--escape",
        action=argparse.BooleanOptionalAction,
        default=escape,
        help=r"expand \n \r \t \' \" \\ and \xHH in the text " + ("(on)" if escape else "(off)"),
    )


def read_prompt(args: argparse.Namespace, *, keep_line_ends: bool = False) -> str | None:
    """The text of -p, -f or -bf, if one was given."""
    if args.file is not None:
        text = text_files.read_text(args.file, keep_line_ends=True) if keep_line_ends else read_text(args.file)
    elif getattr(args, "binary_file", None):
        with text_files.open_bytes(args.binary_file) as file:
            text = text_files.decode_verbatim(file.read(), text_files.display_name(args.binary_file))
    elif args.prompt is not None:
        text = argument_text(args.prompt, "the prompt")
    else:
        return None
    return expand_escapes(text) if args.escape else text


def read_text(path: Path) -> str:
    """The text of a file or, for `-`, of standard input, less one final newline, as in llama.cpp."""
    return text_files.read_text(path).removesuffix("\n")


def piped_text() -> str | None:
    """What a pipe or a file on standard input holds. None for a terminal."""
    if not sys.stdin or not sys.stdin.readable():
        return ""
    with suppress(io.UnsupportedOperation):
        if stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode):  # nohup leaves a /dev/null that cannot be read
            return None if sys.stdin.isatty() else ""
    return read_text(text_files.STDIN)


def argument_text(argument: str, name: str) -> str:
    return text_files.decode_verbatim(os.fsencode(argument), name)


def expand_escapes(text: str) -> str:
    """Unknown escapes stay as typed. `\\xHH` stands for a byte, so several may make up one character."""

    kept = []

    def expand(match: re.Match[str]) -> str:
        if match[1]:
            return _NAMED.get(match[1], match[1])
        try:
            return bytes.fromhex(match[0].replace("\\x", "")).decode()
        except UnicodeDecodeError:
            kept.append(match[0])
            return match[0]

    expanded = _ESCAPE.sub(expand, text)
    if kept:
        log.warning("%.40s is not valid UTF-8, so it stays as typed", kept[0])
    return expanded
