"""The options for images."""

import argparse
from pathlib import Path

from forerun.cli.foreign import add_idle_options
from forerun.cli.options import at_least
from forerun.media.options import MediaOptions


def add_media_options(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("images")
    add = group.add_argument
    add("-mm", "--mmproj", type=Path, default=True, metavar="FILE", help="the projector (a named model's own)")
    add("--no-mmproj", action="store_false", dest="mmproj", default=True, help="take only text")
    add("--image-min-tokens", type=at_least(1), metavar="N", help="of one image, for Qwen's models")
    add("--image-max-tokens", type=at_least(1), metavar="N", help="of one image, for Qwen's models and SmolVLM")
    add_idle_options(parser, "--mmproj-offload --no-mmproj-offload", "encoders run on the CPU", valued=False)
    return group


def media_options(args: argparse.Namespace, *, files: bool | Path = True, urls: bool = True) -> MediaOptions:
    return MediaOptions(args.mmproj, args.image_min_tokens, args.image_max_tokens, files, urls)
