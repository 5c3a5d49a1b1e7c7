"""`lpsearch ui`: serve a study in MLflow."""

import os
import sys
import webbrowser

import click

from ... import search
from ...search.tracking.ui_server import UI_PORT
from ..output import print_message


@click.command("ui", epilog="Example: lpsearch ui --port 8080")
@click.argument("study", required=False)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=UI_PORT,
    metavar="N",
    help=f"The port on 127.0.0.1, or 0 for any free port. Default: {UI_PORT}.",
)
def open_ui(study: str | None, port: int) -> None:
    """Open a study's Pareto chart in MLflow. STUDY defaults to the newest."""
    print_message("Synchronizing MLflow...")
    with search.open_ui(study, port=port) as session:
        click.echo(session.link)
        if _has_desktop():  # otherwise `webbrowser` would run a text browser in this terminal
            webbrowser.open(session.link)
        session.catch_up()
        if session.wait:
            print_message("MLflow has every run. Press Ctrl-C to stop the server.")
            session.wait()


def _has_desktop() -> bool:
    variables = "DISPLAY", "WAYLAND_DISPLAY", "BROWSER"
    return sys.platform != "linux" or any(map(os.environ.get, variables))
