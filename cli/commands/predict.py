"""`lpsearch predict`: run a trained model on images and videos."""

from collections import Counter
from pathlib import Path

import click

from ... import pipelines, search
from ...pipelines.inference.options import ModelOptions
from .. import options
from ..model_options import add_model_options
from ..output import print_json, print_message
from ..progress import report_skip, show_progress_bar

DEFAULT_OUT = Path("predictions")


@click.command("predict", epilog="Example: lpsearch predict STUDY/12 photos/ --out annotated")
@click.argument("model")
@options.sources
@options.out(help=f"For annotated copies. Default: {DEFAULT_OUT}; none with --json or --csv.")
@options.min_score
@add_model_options
@options.plugins_config
@options.as_json
@click.option("--csv", "as_csv", is_flag=True, help="Print each image's counts by class as CSV.")
def predict_boxes(
    model: str,
    sources: tuple[Path, ...],
    out: Path | None,
    min_score: float | None,
    model_options: ModelOptions,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Detect objects in images, directories and videos, and draw their boxes."""
    from ...pipelines.inference.detectors import open_detector  # slow to import
    from ...pipelines.inference.predict import format_counts

    options.check_one_format(as_json, as_csv)
    out = out or (None if as_json or as_csv else DEFAULT_OUT)
    detector = open_detector(search.find_model(model), model_options)
    with show_progress_bar("Detecting") as on_progress:
        predictions = pipelines.predict(detector, sources, out, min_score, on_progress, report_skip)
    if as_json:
        print_json(predictions)
    elif as_csv:
        click.echo(format_counts(predictions, list(dict.fromkeys(detector.classes))), nl=False)
    else:
        counts = Counter(box.label for prediction in predictions for box in prediction.boxes)
        summary = ", ".join(f"{count} {label}" for label, count in counts.most_common())
        click.echo(f"Found {summary or 'nothing'}.")
    if out:
        print_message(f"Annotated copies are in {out}.")
