"""`forerun run`: complete a prompt, or hold a conversation."""

import argparse
import logging
import sys
import time
from contextlib import closing

from forerun.cli.generation import add_draft_options, add_sampling_options, draft_options, sampling_options
from forerun.cli.options import add_backend_options, at_least, backend_options, rounded_context
from forerun.cli.prompts import add_prompt_options, decode_text, expand_escapes, read_prompt
from forerun.cli.terminal import Terminal, timing_report
from forerun.engine.request import Completion, Timings
from forerun.errors import ContextOverflowError
from forerun.runtime import Runtime

log = logging.getLogger(__name__)

_RESERVED = 4  # tokens of the context that llama.cpp keeps from the prompt


def configure(parser: argparse.ArgumentParser) -> None:
    add_backend_options(parser)
    add_prompt_options(parser)
    add = parser.add_argument
    add("-sys", "--system-prompt", metavar="TEXT", help="the system message of a conversation")
    add("-n", "--predict", "--n-predict", type=at_least(-2), default=-1, metavar="N", help="tokens to write (-1: all)")
    add("-c", "--ctx-size", type=at_least(0), default=0, metavar="N", help="context size (0: the model's)")
    add("-cnv", "--conversation", action="store_true", default=None, help="chat (default: if there is a template)")
    add("-no-cnv", "--no-conversation", action="store_false", dest="conversation", help="continue the prompt as text")
    add("-st", "--single-turn", action="store_true", help="end after one reply")
    add("--display-prompt", action=argparse.BooleanOptionalAction, default=True, help="echo a text prompt (on)")
    add(
        "-co",
        "--color",
        nargs="?",
        const="on",
        default="auto",
        choices=("on", "off", "auto"),
        help="mark drafted tokens",
    )
    add_sampling_options(parser)
    add_draft_options(parser)


def run(args: argparse.Namespace) -> None:
    prompt, sampling, drafting = read_prompt(args), sampling_options(args), draft_options(args)
    started = time.perf_counter()
    runtime = Runtime(args.model, backend_options(args, rounded_context(args.ctx_size)), drafting)
    load_seconds, terminal, turns = time.perf_counter() - started, Terminal(args.color), list[Timings]()

    def write(tokens: list[int], echo: str = "") -> Completion:
        if len(tokens) > runtime.n_ctx - _RESERVED:
            limit = f"a context of {runtime.n_ctx} takes at most {runtime.n_ctx - _RESERVED}"
            raise ContextOverflowError(f"the prompt has {len(tokens)} tokens, but {limit}: raise -c")
        terminal.write(echo, "prompt")
        request = runtime.request(tokens, args.predict if args.predict >= 0 else None, sampling)
        turns.append(request.timings)
        with closing(runtime.engine.stream(request)) as pieces:
            for piece in pieces:
                terminal.write(piece.text, "drafted" if piece.drafted else "output")
        if request.result().finish_reason == "length" and len(request.tokens) == runtime.n_ctx:
            log.warning("\nthe context of %d tokens is full", runtime.n_ctx)
        return request.result()

    def converse() -> None:
        if runtime.template.is_default:
            log.warning("the model has no chat template, so ChatML is used")
        messages = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
        said = prompt or _read_message(terminal, args.escape)
        while said is not None:
            messages.append({"role": "user", "content": said})
            messages.append({"role": "assistant", "content": write(runtime.encode(messages)).text})
            if args.single_turn:
                return
            terminal.write("\n")
            said = _read_message(terminal, args.escape)

    try:
        if args.conversation or (args.conversation is None and not runtime.template.is_default):
            converse()
        else:
            if args.system_prompt:
                log.warning("the system prompt is used only in a conversation (-cnv)")
            if write(runtime.encode(prompt or ""), (prompt or "") * args.display_prompt).finish_reason == "stop":
                terminal.write(" [end of text]\n")
    finally:
        runtime.close()
        if turns:
            terminal.write("\n\n")
            print(timing_report(load_seconds, turns), file=sys.stderr)


def _read_message(terminal: Terminal, escape: bool) -> str | None:
    while True:
        terminal.write("\n> ")
        if not (line := sys.stdin.buffer.readline()):
            terminal.write("EOF by user\n")
            return None
        if text := decode_text(line, "the input").removeprefix("\ufeff").rstrip("\r\n"):
            return expand_escapes(text) if escape else text
