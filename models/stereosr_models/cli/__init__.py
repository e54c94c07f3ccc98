"""The `stereosr` command.

Each command is a module with `add_arguments(parser)` and `run(arguments)`. Heavy imports go inside `run`, so that
--help answers at once.
"""

import argparse
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from stereosr_models.cli import info, upscale

COMMANDS = {"upscale": upscale, "info": info}
_INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"stereosr: error: {message} (see {self.prog} --help)\n")


def _say(kind: str, message: object) -> None:
    print(f"stereosr: {kind}: {' '.join(str(message).split()) or type(message).__name__}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="stereosr", description="Stereo super-resolution on fused kernels.")
    parser.add_argument("--traceback", action="store_true", help="on an error, show where it arose")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    arguments = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            COMMANDS[arguments.command].run(arguments)
    except KeyboardInterrupt:
        _say("error", "interrupted")
        return _INTERRUPTED
    except Exception as error:
        if arguments.traceback:
            raise
        _say("error", f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error)
        return 1
    return 0
