"""`forerun models`: list or remove cached models."""

import argparse
import json
import logging

from forerun.errors import ModelError
from forerun.hub.cache import cache_folder, cached_models, remove

log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action")
    parser.set_defaults(json=False)
    listing = actions.add_parser("list", help="show the cached models and their sizes")
    listing.add_argument("--json", action="store_true", help="print each model's name, path and size in bytes as JSON")
    removal = actions.add_parser("rm", help="delete models from the cache")
    removal.add_argument("names", nargs="+", metavar="NAME", help="a listed name; without :QUANT, every quantisation")


def run(args: argparse.Namespace) -> None:
    if args.action == "rm":
        _remove(args.names)
    else:
        _list(args.json)


def _list(as_json: bool) -> None:
    models = cached_models()
    if as_json:
        print(json.dumps([{"name": model.name, "path": str(model.path), "size": model.size} for model in models]))
        return
    if not models:
        log.info("no models are cached in %s", cache_folder())
    width = max((len(model.name) for model in models), default=0)
    for model in models:
        print(f"{model.name:<{width}}  {model.size / 1e6:8.1f} MB")


def _remove(names: list[str]) -> None:
    """Like `rm`, goes on past a name that is not there, and fails at the end."""
    problems = []
    for name in names:
        try:
            for removed in remove(name):
                print(f"removed {removed}")
        except ModelError as error:
            problems.append(str(error))
    if problems:
        raise ModelError("; ".join(problems))
