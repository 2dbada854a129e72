"""The `corellm` command. It loads torch only once its arguments are known to be good."""

import argparse
import logging
import sys
from collections.abc import Sequence

from corellm import __version__
from corellm.cli import chat, generate
from corellm.config import FlexibleArgumentParser
from corellm.errors import EngineDeadError, PluginError

_COMMANDS = {"generate": generate, "chat": chat}


def _parser(plugins: Sequence[str]) -> argparse.ArgumentParser:
    parser = FlexibleArgumentParser(prog="corellm", description="Run a language model.")
    parser.add_argument("--version", action="version", version=f"corellm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("-v", "--verbose", action="store_true", help="Log the start-up.")
        module.add_arguments(command, plugins)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    early.add_argument("--plugins", nargs="+", default=[])  # these bring flags of their own
    try:
        parser = _parser(early.parse_known_args(argv)[0].plugins)
        args, rest = parser.parse_known_args(argv)
        if "prompts" in args and not any(word.startswith("-") for word in rest):
            args.prompts = args.prompts + rest  # argparse takes no prompts that follow a flag
        elif rest:
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        logging.basicConfig(format="%(levelname)s: %(message)s")
        logging.getLogger("corellm").setLevel(logging.INFO if args.verbose else logging.WARNING)
        return _COMMANDS[args.command].run(args)
    except (ValueError, PluginError, EngineDeadError) as error:
        print(f"corellm: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
