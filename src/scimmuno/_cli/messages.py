"""Output of errors, warnings and log messages, with parameters spelled as command-line options."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress

import click

from scimmuno._errors import Argument, InputWarning, render_message
from scimmuno.report._failures import find_interruption

_INTERRUPTED_STATUS = 130


def _quote_word(value: object) -> str:
    return f'"{value}"' if " " in str(value) else str(value)


def _format_option(argument: Argument) -> str:
    """Return ``argument`` as an option of the running command, or in Python syntax if there is no such option."""
    option_names = {parameter.name for parameter in click.get_current_context().command.params}
    if argument == Argument("join", "inner"):
        argument = Argument("shared_markers")
    if argument.name == "contrast" and isinstance(argument.value, str | tuple):
        first, *order = [argument.value] if isinstance(argument.value, str) else argument.value
        if first == "trend":
            return f"`{' --order '.join(['--trend', *map(_quote_word, order)])}`"
    if argument == Argument("contrast") and click.get_current_context().params.get("formula"):
        argument = Argument("terms")
    if argument == Argument("times") and click.get_current_context().params.get("visits"):
        argument = Argument("visits")
    flag = argument.name.replace("_", "-")
    if argument.value is False and f"no_{argument.name}" in option_names:
        return f"`--no-{flag}`"
    if argument.name not in option_names:
        return str(argument)
    if argument.value is ... or argument.value is True:
        return f"`--{flag}`"
    values = argument.value if isinstance(argument.value, tuple | list) else [argument.value]
    return f"`--{flag} {' '.join(map(_quote_word, values))}`"


def format_message(message: object) -> str:
    """Return the text of an error, a warning or a `Message` for a user of the command line."""
    return render_message(message, _format_option)


def print_progress(message: str) -> None:
    """Print ``message`` to the standard error stream."""
    click.echo(message, err=True)


@contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Yield a list that receives the distinct `UserWarning` messages of the block when it ends."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always", UserWarning)
        yield messages
    is_reported = [isinstance(record.message, InputWarning) or record.category is UserWarning for record in records]
    messages += dict.fromkeys(format_message(record.message) for record in compress(records, is_reported))


class _LogPrinter(logging.Handler):
    """Prints each distinct message once, since every tool of a run logs the same design."""

    def __init__(self) -> None:
        super().__init__()
        self._printed_messages: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage() if record.args else format_message(record.msg)
        if message not in self._printed_messages:
            self._printed_messages.add(message)
            print_progress(message)


@contextmanager
def print_log_messages() -> Iterator[None]:
    """Print the log messages of the package while the block runs."""
    handler = _LogPrinter()
    logging.getLogger("scimmuno").addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger("scimmuno").removeHandler(handler)


@contextmanager
def convert_errors() -> Iterator[None]:
    """Turn input errors into a message with exit status 1, and an interruption into exit status 130."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if find_interruption(error):
            print_progress("\nInterrupted.")
            sys.exit(_INTERRUPTED_STATUS)
        if isinstance(error, ValueError | KeyError | OSError | ImportError):
            raise click.ClickException(format_message(error) or repr(error)) from error
        raise
