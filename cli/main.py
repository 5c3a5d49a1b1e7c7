"""The `lpsearch` command group, and the error handling that all commands share."""

import io
import sys
import traceback
from collections import Counter
from contextlib import suppress
from typing import Any, NoReturn

import click

from ..blocks.errors import InputError
from ..pipelines.utils.filesystem import is_disk_full_error
from ..search.executors import JobError
from .commands.ablate import run_ablation
from .commands.data import describe_dataset
from .commands.doctor import run_diagnostics
from .commands.evaluate import evaluate_model
from .commands.export import export_model
from .commands.front import show_front
from .commands.label import label_images
from .commands.measure import measure_models
from .commands.predict import predict_boxes
from .commands.study import run_study
from .commands.train import train_model
from .commands.ui import open_ui
from .signals import SignalHandler
from .verbosity import add_verbose_option, is_verbose

ERROR_EXIT_CODE = 2
RESUME_HINT = "Finished work is saved. Run the same command to resume."


class CommandGroup(click.Group):
    """Turns expected errors and signals into a message and an exit code."""

    def add_command(self, cmd: click.Command, name: str | None = None) -> None:
        super().add_command(add_verbose_option(cmd), name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:  # shell completion must not fail
            _reject_repeated_options(click.Context(command, ctx, name), arguments)
        return name, command, arguments

    def invoke(self, ctx: click.Context) -> Any:
        with SignalHandler() as signals:
            ctx.obj = signals
            try:
                return super().invoke(ctx)
            except (Exception, KeyboardInterrupt) as error:
                # A library may convert KeyboardInterrupt into another exception.
                if signals.received or isinstance(error, KeyboardInterrupt):
                    _exit_with_error(ctx, f"\nStopped. {RESUME_HINT}", signals.exit_code)
                if is_disk_full_error(error):
                    _exit_with_error(ctx, f"Error: {error}. Free space on that disk. {RESUME_HINT}")
                if isinstance(error, BrokenPipeError):
                    raise  # click exits silently on a broken pipe
                if isinstance(error, InputError | OSError | JobError):
                    _exit_with_error(ctx, f"Error: {error}")
                raise


def _reject_repeated_options(ctx: click.Context, arguments: list[str]) -> None:
    """Raise UsageError if `arguments` repeat a single-value option: click would keep the last."""
    *_, parameters = ctx.command.make_parser(ctx).parse_args(list(arguments))
    options = [parameter for parameter in parameters if isinstance(parameter, click.Option)]
    for option, count in Counter(options).items():
        if count > 1 and not (option.multiple or option.is_flag):
            message = f"{option.opts[0]} takes one value, but was given {count} times."
            raise click.UsageError(message, ctx)


def _exit_with_error(ctx: click.Context, message: str, code: int = ERROR_EXIT_CODE) -> NoReturn:
    """Print `message`, after the current exception's traceback under `--verbose`, and exit."""
    with suppress(OSError):  # stderr may be redirected to the disk that is full
        click.echo(traceback.format_exc() + message if is_verbose(ctx) else message, err=True)
    ctx.exit(code)


@click.group(cls=CommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="lpsearch")
@add_verbose_option
def main() -> None:
    """Find the object detector with the most accuracy per joule on your data and device."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may not cover a class name
        sys.stdout.reconfigure(errors="backslashreplace")


main.add_command(run_study)
main.add_command(run_ablation)
main.add_command(show_front)
main.add_command(open_ui)
main.add_command(describe_dataset)
main.add_command(train_model)
main.add_command(evaluate_model)
main.add_command(predict_boxes)
main.add_command(label_images)
main.add_command(export_model)
main.add_command(measure_models)
main.add_command(run_diagnostics)
