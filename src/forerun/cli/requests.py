"""The options of a request, or on a server its defaults."""

import argparse

from forerun.api.options import ChatOptions, GenerationOptions, check_together
from forerun.cli.flags import add_options, given_options
from forerun.options import declared
from forerun.sampling.options import SamplingOptions


def add_request_options(parser: argparse.ArgumentParser) -> None:
    add_options(parser, GenerationOptions, "generation", without=declared(SamplingOptions))
    add_options(parser, SamplingOptions, "sampling")
    add_options(parser, ChatOptions, "tools and reasoning", without=declared(GenerationOptions))


def request_options(args: argparse.Namespace) -> ChatOptions:
    return sound_options(given_options(args, ChatOptions))


def sound_options(options: ChatOptions) -> ChatOptions:
    """Checks the grammar too, so that a mistake in it shows before the model loads."""
    check_together(options)
    if options.get("grammar") or "json_schema" in options:
        from forerun.sampling.grammar import compile_grammar

        compile_grammar(options)
    return options
