"""The command line: parse, call the library, print."""

import io
import logging
import sys

from worldloop.cli.commands import app
from worldloop.cli.console import ConsoleHandler, errors
from worldloop.errors import RunError, UsageError


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a terminal that lacks a character, such as √
    logger = logging.getLogger("worldloop")
    logger.handlers, logger.propagate = [ConsoleHandler()], False
    logger.setLevel(logging.INFO)
    try:
        app(prog_name="worldloop")
    except (UsageError, RunError) as error:
        errors.print(f"error: {error}", style="red")
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except OSError as error:
        if error.filename is None:
            raise
        errors.print(f"error: cannot use {str(error.filename)[:200]}: {error.strerror}", style="red")
        sys.exit(2)
