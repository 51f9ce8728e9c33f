"""`forerun tokenize`: the tokens of a text, in llama-tokenize's format."""

import argparse
import logging
import sys

from forerun import hub
from forerun.cli.options import add_model_option, named_model
from forerun.cli.prompts import add_prompt_options, expand_escapes, read_prompt
from forerun.errors import InputError
from forerun.formats.gguf import GGUFFile
from forerun.formats.text import STDIN, read_text
from forerun.text import Tokenizer


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_option(parser, words="MODEL")
    add_prompt_options(parser, binary=True)
    parser.add_argument("--stdin", action="store_true", help="read the text from standard input")
    parser.add_argument("--ids", action="store_true", help="print only the ids, as in [1, 2, 3]")
    parser.add_argument("--no-bos", action="store_true", help="do not add BOS, even if the model asks for it")
    parser.add_argument("--no-parse-special", action="store_true", help="treat control tokens' spellings as text")
    parser.add_argument("--show-count", action="store_true", help="end with the number of tokens")
    parser.add_argument("--log-disable", action="store_true", help="print no warnings")


def run(args: argparse.Namespace) -> None:
    if args.log_disable:
        logging.getLogger("forerun").setLevel(logging.ERROR)
    text = read_prompt(args, keep_line_ends=True)
    if args.stdin == (text is not None):
        raise InputError("give the text with exactly one of -p, -f, -bf and --stdin")
    tokenizer = Tokenizer(GGUFFile(hub.resolve(named_model(args))))
    if text is None:
        text = read_text(STDIN, keep_line_ends=True)
        text = expand_escapes(text) if args.escape else text

    add_special = tokenizer.add_bos and not args.no_bos
    tokens = tokenizer.encode(text, add_special=add_special, parse_special=not args.no_parse_special)
    if args.ids:
        print(tokens)
    else:  # as bytes, because a token may hold part of a character
        lines = {token: b"%6d -> '%b'\n" % (token, tokenizer.piece(token, special=True)) for token in set(tokens)}
        sys.stdout.buffer.writelines(lines[token] for token in tokens)
    if args.show_count:
        print(f"Total number of tokens: {len(tokens)}")
