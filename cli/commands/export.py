"""`lpsearch export`: write a trained model for deployment."""

from pathlib import Path

import click

from ... import search
from ...pipelines.data.config import DataChoice
from ...pipelines.export.formats import EXPORT_FORMATS
from .. import model_options, options
from ..output import print_json, print_message


@click.command("export", epilog="Example: lpsearch export STUDY/12:int8 --out detector")
@click.argument("model")
@options.out(required=True, help="The directory for the model, its model card and detect.py.")
@click.option(
    "--format",
    type=click.Choice(list(EXPORT_FORMATS)),
    help="Default: that of MODEL, or else onnx.",
)
@model_options.min_recall
@options.data(help="The training dataset if it has moved, or any images to verify the export on.")
@options.plugins_config
@options.as_json
def export_model(
    model: str,
    out: Path,
    format: str | None,
    min_recall: dict[str, float] | None,
    data: tuple[str, ...],
    as_json: bool,
) -> None:
    """Export a trained model for a runtime, verified against PyTorch."""
    choice = DataChoice(data) if data else None
    result = search.export_model(model, out, choice, format=format, min_recall=min_recall)
    if result.verdict:
        print_message(result.verdict)
    elif check := result.check:
        print_message(
            f"On {check.images} images, whole and cropped, the export differs from PyTorch by at "
            f"most {check.box_error_px:.2g} pixels and {check.score_error:.2g} in score."
        )
    if result.warning:
        print_message(result.warning)
    for name, min_score in result.description.class_min_scores.items():
        print_message(f"The threshold of {name} is {min_score:.3f}.")
    if as_json:
        print_json(result)
    else:
        click.echo("\n".join(result.files))
