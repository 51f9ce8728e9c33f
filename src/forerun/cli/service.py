"""The options of the commands that answer requests: `serve` and `batch`."""

import argparse
import json
from pathlib import Path
from typing import Any

from forerun.cli.adjustments import add_adjustment_options, adjustments
from forerun.cli.drafting import add_draft_options, draft_options
from forerun.cli.embed import add_pooling_options
from forerun.cli.foreign import add_foreign_options
from forerun.cli.media import add_media_options, media_options
from forerun.cli.options import at_least, backend_options, rounded_context
from forerun.cli.process import add_process_options
from forerun.cli.prompts import read_text
from forerun.cli.sampling import add_sampling_options, sampling_options
from forerun.engine.generation import GenerationOptions
from forerun.errors import InputError
from forerun.server.blueprint import Blueprint
from forerun.server.settings import Settings

_MOST_SLOTS = 1024


def _object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value


def add_service_options(parser: argparse.ArgumentParser) -> None:
    """Comes last, since it answers all of llama.cpp's flags that the command has given no meaning."""
    toggle = argparse.BooleanOptionalAction
    add = parser.add_argument_group("requests").add_argument
    add("-a", "--alias", metavar="NAME", help="the model's name in replies")
    add("-np", "--parallel", type=at_least(-1), default=-1, metavar="N", help=f"that run at once ({Settings.slots})")
    add("--max-body", type=at_least(1), default=Settings.body_bytes >> 20, metavar="MiB", help="of one (%(default)s)")

    add = parser.add_argument_group("defaults of a request").add_argument
    add("-c", "--ctx-size", type=at_least(0), default=0, metavar="N", help="of each request (0: the model's)")
    predict = "-n", "--predict", "--n-predict"
    add(*predict, type=at_least(-2), default=-1, metavar="N", help="most tokens in a reply (-1: all)")
    add("-r", "--reverse-prompt", action="append", default=[], metavar="TEXT", help="a stop string; repeatable")
    add("--context-shift", action=toggle, default=False, help="drop old tokens when the context is full (off)")
    add("--keep", type=at_least(-1), default=0, metavar="N", help="prompt tokens that survive a shift (0; -1: all)")
    add("-sp", "--special", action="store_true", help="spell out control tokens")
    add("--spm-infill", action="store_true", help="put the suffix before the prefix")
    add("--lora-init-without-apply", action="store_true", help="start with the adapters off")
    add("--chat-template", metavar="TEMPLATE", help="Jinja, or a family's name, in place of the model's")
    add("--chat-template-file", type=Path, metavar="FILE")
    add("--chat-template-kwargs", type=_object, default={}, metavar="JSON", help="variables for the template")
    add("--jinja", action="store_true", help="use the model's template, as always")
    add("-rea", "--reasoning", nargs="?", const="on", default="auto", choices=("on", "off", "auto"))
    formats = "auto", "deepseek", "none"
    add("--reasoning-format", choices=formats, default="auto", help="none leaves it in the content")
    add("--prefill-assistant", action=toggle, default=True, help="continue a last message of the assistant's (on)")

    add_pooling_options(parser)
    add = add_media_options(parser).add_argument
    add("--media-path", type=Path, metavar="FOLDER", help="let requests name images in it, as file://NAME")
    add("--media-urls", action="store_true", help="let requests name images by URL, which are then downloaded")
    add_sampling_options(parser)
    add_draft_options(parser)
    add_adjustment_options(parser)
    add_process_options(parser)
    add_foreign_options(parser)
    parser.set_defaults(escape=True)


def blueprint(args: argparse.Namespace) -> Blueprint:
    if args.chat_template and args.chat_template_file:
        raise InputError("give either --chat-template or --chat-template-file, not both")
    if args.media_path and not args.media_path.is_dir():
        raise InputError(f"--media-path: {args.media_path} is not a folder")
    return Blueprint(
        args.model,
        backend_options(args, rounded_context(args.ctx_size)),
        draft_options(args),
        adjustments(args),
        read_text(args.chat_template_file) if args.chat_template_file else args.chat_template,
        media_options(args, files=args.media_path.resolve() if args.media_path else False, urls=args.media_urls),
        _settings(args),
    )


def _settings(args: argparse.Namespace) -> Settings:
    if args.parallel > _MOST_SLOTS:
        raise InputError(f"-np must be at most {_MOST_SLOTS}, not {args.parallel}")
    thinking = {} if args.reasoning == "auto" else {"enable_thinking": args.reasoning == "on"}
    return Settings(
        alias=args.alias,
        body_bytes=args.max_body << 20,
        slots=args.parallel if args.parallel > 0 else Settings.slots,
        lora=args.lora,
        lora_applied=not args.lora_init_without_apply,
        suffix_first=args.spm_infill,
        prefill=args.prefill_assistant,
        reasoning_apart=args.reasoning_format != "none",
        pooling=args.pooling,
        norm=args.embd_normalize,
        sampling=sampling_options(args),
        generation=GenerationOptions(args.predict, args.reverse_prompt, args.special, args.context_shift, args.keep),
        variables=thinking | args.chat_template_kwargs,
    )
