"""`--verbose`, and the handler that prints the `lpsearch` logger's records to stderr."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import click

from .output import print_message

VERBOSE_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"


class _ConsoleHandler(logging.Handler):
    """Prints through the stderr console, which keeps the live progress line below the record."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print_message(self.format(record))
        except Exception:
            self.handleError(record)


@contextmanager
def _log_to_stderr(verbose: bool) -> Iterator[None]:
    logger = logging.getLogger("lpsearch")
    level, propagate = logger.level, logger.propagate
    # The handler has its own level, because a study's log file may lower the logger's.
    handler = _ConsoleHandler(logging.DEBUG if verbose else logging.WARNING)
    if verbose:
        # The observer has already printed what `LoggingObserver` logs at INFO.
        handler.addFilter(lambda record: not record.name.endswith(".study_log"))
        handler.setFormatter(logging.Formatter(VERBOSE_FORMAT))
        logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    logger.propagate = False  # a plugin or library may have given the root logger a handler
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def is_verbose(ctx: click.Context) -> bool:
    """Return whether `--verbose` was given to the command of `ctx` or to its group."""
    return ctx.meta.get("lpsearch.verbose", False)


def _configure_logging(ctx: click.Context, _: click.Parameter, verbose: bool) -> None:
    ctx.meta["lpsearch.verbose"] = verbose or is_verbose(ctx)
    if ctx.parent:  # a command is parsed after its group, so the value is now final
        ctx.parent.with_resource(_log_to_stderr(is_verbose(ctx)))


add_verbose_option = click.option(
    "-v",
    "--verbose",
    is_flag=True,
    is_eager=True,  # the callbacks of other options may log or raise
    expose_value=False,
    callback=_configure_logging,
    help="Print debug logs, and the traceback of an error.",
)
