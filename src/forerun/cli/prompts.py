"""The options that give a command its text, with llama.cpp's rules for files and escapes."""

import argparse
import logging
import os
import re
from pathlib import Path

from forerun.errors import InputError

log = logging.getLogger(__name__)

_ESCAPE = re.compile(r"""(?:\\x[0-9a-fA-F]{2})++|\\([nrt'"\\])""")
_NAMED = {"n": "\n", "r": "\r", "t": "\t"}


def add_prompt_options(parser: argparse.ArgumentParser, *, binary: bool = False, escape: bool = True) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("-p", "--prompt", metavar="TEXT", help="the text")
    source.add_argument("-f", "--file", type=Path, help="a UTF-8 file that holds the text")
    if binary:
        source.add_argument("-bf", "--binary-file", type=Path, metavar="FILE", help="the same, read byte for byte")
    parser.add_argument(
        "-e",
        "--escape",
        action=argparse.BooleanOptionalAction,
        default=escape,
        help=r"expand \n \r \t \' \" \\ and \xHH in the text " + ("(on)" if escape else "(off)"),
    )


def read_prompt(args: argparse.Namespace, *, verbatim: bool = False) -> str | None:
    """The text of -p or -f, if either was given."""
    if args.file is not None:
        text = read_text(args.file, verbatim=verbatim)
    elif getattr(args, "binary_file", None):
        text = read_text(args.binary_file, verbatim=True)
    elif args.prompt is not None:
        text = decode_text(os.fsencode(args.prompt), "the prompt")
    else:
        return None
    return expand_escapes(text) if args.escape else text


def read_text(path: Path, *, verbatim: bool = False) -> str:
    try:
        text = decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    return text if verbatim else clean(text)


def clean(text: str) -> str:
    """Ends every line with LF, and takes off a byte order mark and one final newline."""
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")).removesuffix("\n")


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


def decode_text(data: bytes, name: str) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not valid UTF-8: byte 0x{data[error.start]:02X} at offset {error.start}") from None
