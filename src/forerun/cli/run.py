"""`forerun run`: complete a prompt, or hold a conversation."""

import argparse
import logging
import os
import time
from pathlib import Path
from typing import Any

from forerun.chat.families import family_source
from forerun.chat.growing import Conversation
from forerun.chat.template import ChatTemplate
from forerun.cli.adjustments import add_adjustment_options, adjustments
from forerun.cli.dialogue import Dialogue, Manner, attach
from forerun.cli.drafting import add_draft_options, draft_options
from forerun.cli.foreign import add_foreign_options
from forerun.cli.keyboard import Keyboard
from forerun.cli.media import add_media_options, media_options
from forerun.cli.options import add_backend_options, at_least, backend_options, rounded_context
from forerun.cli.process import add_process_options, apply_process_options
from forerun.cli.prompt_cache import PromptCache
from forerun.cli.prompts import add_prompt_options, argument_text, expand_escapes, read_prompt, read_text
from forerun.cli.sampling import add_sampling_options, sampling_options
from forerun.cli.terminal import Terminal, timing_report
from forerun.engine.generation import GenerationOptions
from forerun.errors import InputError
from forerun.graph.prompt import Prompt
from forerun.media.attachments import Attachment
from forerun.runtime import Runtime

log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    toggle = argparse.BooleanOptionalAction
    add_backend_options(parser)
    add_prompt_options(parser, binary=True)
    add = parser.add_argument
    add("-n", "--predict", "--n-predict", type=at_least(-2), default=-1, metavar="N", help="tokens to write (-1: all)")
    add("-c", "--ctx-size", type=at_least(0), default=0, metavar="N", help="context size (0: the model's)")
    add("--cfg-negative-prompt", metavar="TEXT", help="what guidance steers away from")

    add = parser.add_argument_group("conversation").add_argument
    add("-cnv", "--conversation", action="store_true", default=None, help="chat (default: if there is a template)")
    add("-no-cnv", "--no-conversation", action="store_false", dest="conversation", help="continue the prompt as text")
    add("-st", "--single-turn", action="store_true", help="end after one reply")
    add("-sys", "--system-prompt", metavar="TEXT", help="the system message")
    add("-sysf", "--system-prompt-file", type=Path, metavar="FILE")
    add("--chat-template", metavar="TEMPLATE", help="Jinja, or a family's name, in place of the model's")
    add("--chat-template-file", type=Path, metavar="FILE")
    add("--jinja", action=toggle, default=True, help="without it, the plain format of the template's family (on)")
    add("-rea", "--reasoning", nargs="?", const="on", default="auto", choices=("on", "off", "auto"))

    add = parser.add_argument_group("interaction").add_argument
    add("-i", "--interactive", action="store_true", help="take input whenever the model stops")
    add("-if", "--interactive-first", action="store_true", help="and before it starts")
    add("-r", "--reverse-prompt", action="append", default=[], metavar="TEXT", help="stop after this; repeatable")
    add("--in-prefix", default="", metavar="TEXT", help="goes before each input, in place of the template")
    add("--in-suffix", default="", metavar="TEXT", help="goes after it")
    add("--in-prefix-bos", action="store_true", help="BOS goes before the prefix")
    add("-mli", "--multiline-input", action="store_true", help="Return continues the input; a final \\ or / submits")
    add("--simple-io", action="store_true", help="no line editing")

    add = parser.add_argument_group("output").add_argument
    add("--display-prompt", action=toggle, default=True, help="echo the prompt (on)")
    add("--verbose-prompt", action="store_true", help="log the prompt's tokens")
    add("-sp", "--special", action="store_true", help="print control tokens")
    add("-co", "--color", nargs="?", const="on", default="auto", choices=("on", "off", "auto"))
    add("--perf", action=toggle, default=True, help="report timings at the end (on)")

    add = parser.add_argument_group("long texts and saved state").add_argument
    add("--context-shift", action=toggle, default=False, help="drop old tokens when the context is full (off)")
    add("--keep", type=at_least(-1), default=0, metavar="N", help="prompt tokens that survive a shift (0; -1: all)")
    add("-gan", "--grp-attn-n", type=at_least(1), default=1, metavar="N", help="self-extend's factor (1: off)")
    add("-gaw", "--grp-attn-w", type=at_least(1), default=512, metavar="N", help="self-extend's width (512)")
    add("--prompt-cache", type=Path, metavar="FILE", help="keep the evaluated prompt in a file")
    add("--prompt-cache-all", action="store_true", help="and the output too")
    add("--prompt-cache-ro", action="store_true", help="never write that file")

    add = add_media_options(parser).add_argument
    add("--image", action="append", default=[], metavar="FILE", help="or a URL, for the first message; repeatable")
    add_sampling_options(parser)
    add_draft_options(parser)
    add_adjustment_options(parser)
    add_process_options(parser)
    add_foreign_options(parser)
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> None:
        from importlib.metadata import version

        print("forerun", version("forerun"))
        parser.exit()


def run(args: argparse.Namespace) -> None:
    apply_process_options(args)
    _read_texts(args)
    _check(args)
    sampling, options = sampling_options(args), _generation_options(args)
    started = time.perf_counter()
    backend = backend_options(args, rounded_context(args.ctx_size))
    runtime = Runtime(
        args.model, backend, draft_options(args), adjustments(args), args.chat_template, media_options(args)
    )
    images = attach(runtime, args.image)
    cache = args.prompt_cache and PromptCache(runtime, args.prompt_cache, read_only=args.prompt_cache_ro)
    load_seconds = time.perf_counter() - started

    manner, chat = _choose_mode(args, runtime)
    if runtime.program.source and manner.interactive:
        raise InputError("an encoder-decoder model answers one prompt, and holds no conversation")
    prompt = _first_tokens(args, runtime, chat, cache.tokens if cache else Prompt(), manner, images)
    user_first = not args.prompt if manner.conversation else args.interactive_first
    terminal = Terminal(args.color)
    dialogue = Dialogue(runtime, sampling, options, manner, chat, terminal)
    dialogue.begin(prompt)
    dialogue.images = images if chat and not args.prompt else []
    for token in prompt.text() if args.verbose_prompt else ():
        log.info("%6d -> %r", token, runtime.tokenizer.piece(token, special=True).decode(errors="replace"))
    try:
        if cache and prompt:  # past its first group, self-extend has cells that no file holds
            dialogue.timings.append(cache.prepare(prompt[: dialogue.lanes[0].room]))
        if args.display_prompt and (args.predict or manner.interactive):
            dialogue.echo(prompt)
            terminal.write("\n" if runtime.program.source else "")
        keyboard = manner.interactive and Keyboard(terminal, multiline=args.multiline_input, simple=args.simple_io)
        dialogue.run(keyboard or None, user_first=user_first)
        if args.prompt_cache_all and dialogue.lanes:
            cache.save_output(dialogue.lanes[0])
    finally:
        runtime.close()
        terminal.write("\n\n")
        if args.perf:
            log.info("%s", timing_report(load_seconds, dialogue.timings))


def _read_texts(args: argparse.Namespace) -> None:
    """Replaces the text options by their final texts."""

    def text(given: str, name: str, *, escape: bool = args.escape) -> str:
        decoded = argument_text(given, name)
        return expand_escapes(decoded) if escape else decoded

    args.prompt = read_prompt(args)
    args.in_prefix, args.in_suffix = text(args.in_prefix, "--in-prefix"), text(args.in_suffix, "--in-suffix")
    args.reverse_prompt = [text(one, "a reverse prompt") for one in args.reverse_prompt if one]
    args.cfg_negative_prompt = args.cfg_negative_prompt and text(args.cfg_negative_prompt, "the negative prompt")
    for name in "system_prompt", "chat_template":
        given, path, flag = getattr(args, name), getattr(args, f"{name}_file"), "--" + name.replace("_", "-")
        if given and path:
            raise InputError(f"give either {flag} or {flag}-file, not both")
        setattr(args, name, read_text(path) if path else given and text(given, flag, escape=False))


def _check(args: argparse.Namespace) -> None:
    if (args.prompt_cache_all or args.prompt_cache_ro) and not args.prompt_cache:
        raise InputError("--prompt-cache-all and --prompt-cache-ro need --prompt-cache FILE")
    if args.prompt_cache_all and (args.interactive or args.interactive_first):
        raise InputError("--prompt-cache-all cannot be combined with -i or -if")
    for name in sorted(name for name in os.environ if name.startswith("LLAMA_ARG_")):
        log.warning("%s has no effect: give its flag instead", name)


def _generation_options(args: argparse.Namespace) -> GenerationOptions:
    return GenerationOptions(
        max_tokens=args.predict,
        special=args.special,
        context_shift=args.context_shift,
        n_keep=args.keep,
        grp_attn_n=args.grp_attn_n,
        grp_attn_w=args.grp_attn_w,
        cfg_negative_prompt=args.cfg_negative_prompt,
    )


def _choose_mode(args: argparse.Namespace, runtime: Runtime) -> tuple[Manner, Conversation | None]:
    has_template = not runtime.template.is_default
    conversation = has_template if args.conversation is None else args.conversation
    chat = None
    if conversation and not (args.in_prefix or args.in_suffix or args.in_prefix_bos):
        if not has_template:
            log.warning("the model has no chat template, so ChatML is used")
        template = runtime.template
        if not args.jinja:
            template = ChatTemplate(runtime.tokenizer, family_source(template.source), template.encoder)
        thinking = {} if args.reasoning == "auto" else {"enable_thinking": args.reasoning == "on"}
        chat = Conversation(template, args.system_prompt, **thinking)
    elif args.system_prompt or args.chat_template or args.reasoning != "auto":
        log.warning("the system prompt, the template and --reasoning are used only in a conversation with a template")
    asked = args.interactive or args.interactive_first
    interactive = not (args.single_turn and args.prompt) if conversation else asked
    wrapping = args.in_prefix, args.in_suffix, args.in_prefix_bos
    return Manner(conversation, interactive, args.single_turn, args.reverse_prompt, *wrapping, args.escape), chat


def _first_tokens(
    args: argparse.Namespace,
    runtime: Runtime,
    chat: Conversation | None,
    cached: Prompt,
    manner: Manner,
    images: list[Attachment],
) -> Prompt:
    if chat:
        return (chat.say(args.prompt, images).whole or Prompt()) if args.prompt else chat.opening()
    if images:
        return runtime.encode_with_images(args.prompt or "", images)
    if cached and not args.prompt:
        return cached
    if manner.conversation or args.interactive_first:  # an empty prompt will do, since the user writes first
        return Prompt(runtime.tokenizer.encode(args.prompt or "", add_special=True))
    return runtime.encode(args.prompt or "")
