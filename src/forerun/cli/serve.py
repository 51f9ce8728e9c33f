"""`forerun serve`: an HTTP server for the clients of OpenAI, Anthropic and llama-server."""

import argparse
import json
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerun.cli.adjustments import add_adjustment_options, adjustments
from forerun.cli.drafting import add_draft_options, draft_options
from forerun.cli.embed import add_pooling_options
from forerun.cli.foreign import add_foreign_options, add_idle_options
from forerun.cli.media import add_media_options, media_options
from forerun.cli.options import add_backend_options, at_least, backend_options, list_of, rounded_context
from forerun.cli.process import add_process_options, apply_process_options
from forerun.cli.prompts import read_text
from forerun.cli.sampling import add_sampling_options, sampling_options
from forerun.engine.generation import GenerationOptions
from forerun.errors import InputError
from forerun.runtime import Runtime
from forerun.server.settings import Settings

if TYPE_CHECKING:
    from forerun.server.service import Service

log = logging.getLogger(__name__)


def _port(text: str) -> int:
    if not 0 <= int(text) < 2**16:
        raise argparse.ArgumentTypeError(f"must be from 0 to 65535, not {text}")
    return int(text)


def _object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value


def configure(parser: argparse.ArgumentParser) -> None:
    toggle, words = argparse.BooleanOptionalAction, list_of(str.strip)
    add_backend_options(parser)
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (127.0.0.1)")
    add("--port", type=_port, default=8080, help="0 takes any free one (8080)")
    add("-a", "--alias", metavar="NAME", help="the model's name in replies")
    add("--api-key", type=words, action="extend", default=[], metavar="KEY,...", help="default: $LLAMA_API_KEY")
    add("--api-key-file", type=Path, metavar="FILE", help="more keys, one on each line; # begins a comment line")
    add(
        "--cors-origins",
        type=words,
        action="extend",
        default=[],
        metavar="URL,...",
        help="other sites that may call it; * for all",
    )
    add("-np", "--parallel", type=at_least(-1), default=-1, metavar="N", help=f"slots ({Settings.slots})")
    add(
        "--max-queue",
        type=at_least(0),
        default=Settings.queue,
        metavar="N",
        help="generations that may wait (%(default)s)",
    )
    add(
        "--max-body",
        type=at_least(1),
        default=Settings.body_bytes >> 20,
        metavar="MiB",
        help="of a request (%(default)s)",
    )
    add("--shutdown-timeout", type=at_least(0), default=30, metavar="SECONDS", help="for running requests to end (30)")
    add("--metrics", action="store_true", help="serve /metrics")
    add("--slots", action=toggle, default=True, help="serve the list at /slots (on)")
    add("--slot-save-path", type=Path, metavar="FOLDER", help="where slots are saved")
    add("--webui", "--ui", action=toggle, default=True, help="serve the chat page (on)")

    add = parser.add_argument_group("defaults of a request").add_argument
    add("-c", "--ctx-size", type=at_least(0), default=0, metavar="N", help="of each request (0: the model's)")
    add(
        "-n",
        "--predict",
        "--n-predict",
        type=at_least(-2),
        default=-1,
        metavar="N",
        help="most tokens in a reply (-1: all)",
    )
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
    add(
        "--reasoning-format", choices=("auto", "deepseek", "none"), default="auto", help="none leaves it in the content"
    )
    add("--prefill-assistant", action=toggle, default=True, help="continue a last message of the assistant's (on)")

    add_pooling_options(parser)

    add = add_media_options(parser).add_argument
    add("--media-path", type=Path, metavar="FOLDER", help="let requests name images in it, as file://NAME")
    add("--media-urls", action="store_true", help="let requests name images by URL, which the server downloads")
    add_sampling_options(parser)
    add_draft_options(parser)
    add_adjustment_options(parser)
    add_process_options(parser)
    add_foreign_options(parser)
    add_idle_options(parser, "--threads-http -to --timeout", "connections need no thread each, and never time out")
    shared = "-sps --slot-prompt-similarity --cache-reuse -ctxcp --ctx-checkpoints --swa-checkpoints"
    add_idle_options(parser, shared, "all requests share one pool and its prefixes")
    add_idle_options(parser, "-cb --cont-batching -kvu --kv-unified --cache-prompt", "that is always so", valued=False)
    served = "--embedding --embeddings --rerank --reranking"
    add_idle_options(parser, served, "those routes answer whenever the model suits them", valued=False)
    parser.set_defaults(escape=True)


def run(args: argparse.Namespace) -> None:
    from forerun.server.guard import is_loopback
    from forerun.server.process import Server, listen

    apply_process_options(args)
    if args.chat_template and args.chat_template_file:
        raise InputError("give either --chat-template or --chat-template-file, not both")
    template = read_text(args.chat_template_file) if args.chat_template_file else args.chat_template
    backend, drafting, adjusted = (
        backend_options(args, rounded_context(args.ctx_size)),
        draft_options(args),
        adjustments(args),
    )

    if args.media_path and not args.media_path.is_dir():
        raise InputError(f"--media-path: {args.media_path} is not a folder")
    media = media_options(args, files=args.media_path.resolve() if args.media_path else False, urls=args.media_urls)

    with listen(args.host, args.port) as listener:
        settings = _settings(args, loopback=is_loopback(listener.getsockname()[0]))
        if not settings.loopback and not settings.api_keys:
            log.warning("anyone who can reach %s may use the server: consider --api-key", args.host)

        def load() -> "Service":
            from forerun.server.service import Service

            name = Path(args.model).resolve().name if Path(args.model).exists() else args.model
            service = Service(Runtime(args.model, backend, drafting, adjusted, template, media), settings, name)
            if args.lora_init_without_apply:
                service.scales = service.scales_of([])
            return service

        Server(listener, settings, load, args.shutdown_timeout).run()


def _settings(args: argparse.Namespace, *, loopback: bool) -> Settings:
    if args.slot_save_path and not args.slot_save_path.is_dir():
        raise InputError(f"--slot-save-path: {args.slot_save_path} is not a folder")
    if args.parallel > 1024:
        raise InputError(f"-np must be at most 1024, not {args.parallel}")
    generation = GenerationOptions(args.predict, args.reverse_prompt, args.special, args.context_shift, args.keep)
    thinking = {} if args.reasoning == "auto" else {"enable_thinking": args.reasoning == "on"}
    return Settings(
        alias=args.alias,
        api_keys=_keys(args),
        origins=[origin.lower().rstrip("/") for origin in args.cors_origins if origin],
        loopback=loopback,
        body_bytes=args.max_body << 20,
        slots=args.parallel if args.parallel > 0 else Settings.slots,
        queue=args.max_queue,
        slot_folder=args.slot_save_path and args.slot_save_path.resolve(),
        lora=args.lora,
        metrics=args.metrics,
        page=args.webui,
        shows_slots=args.slots,
        suffix_first=args.spm_infill,
        prefill=args.prefill_assistant,
        reasoning_apart=args.reasoning_format != "none",
        pooling=args.pooling,
        norm=args.embd_normalize,
        sampling=sampling_options(args),
        generation=generation,
        variables=thinking | args.chat_template_kwargs,
    )


def _keys(args: argparse.Namespace) -> list[str]:
    """A source that is named but holds no key is an error, or a mistake would leave the server open."""
    keys = args.api_key or ([] if "LLAMA_API_KEY" not in os.environ else os.environ["LLAMA_API_KEY"].split(","))
    if args.api_key_file:
        lines = read_text(args.api_key_file).splitlines()
        keys = [*keys, "", *(line for line in lines if not line.lstrip().startswith("#"))]
    if not (found := list(dict.fromkeys(filter(None, map(str.strip, keys))))) and keys:
        raise InputError("--api-key, --api-key-file or LLAMA_API_KEY is given, but holds no key")
    return found
