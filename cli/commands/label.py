"""`lpsearch label`: write a model's labels for review."""

from pathlib import Path

import click

from ... import pipelines, search
from ...pipelines.inference.options import ModelOptions
from ...pipelines.utils.formatting import pluralize
from .. import options
from ..model_options import add_model_options
from ..output import print_json, print_message
from ..progress import report_skip, show_progress_bar


@click.command("label", epilog="Example: lpsearch label STUDY/12 frames/ --out to-review")
@click.argument("model")
@options.sources
@options.out(required=True, help="A new directory for the images, their labels and review.csv.")
@click.option(
    "--format", type=click.Choice(["yolo", "coco"]), default="yolo", help="Default: yolo."
)
@options.classes
@options.min_score
@add_model_options
@options.device
@options.plugins_config
@options.as_json
def label_images(
    model: str,
    sources: tuple[Path, ...],
    out: Path,
    format: str,
    classes: tuple[str, ...] | None,
    min_score: float | None,
    model_options: ModelOptions,
    device: str | None,
    as_json: bool,
) -> None:
    """Label images and videos with a model, for review in CVAT or Label Studio.

    MODEL may also be another tool's ONNX file, or hf:NAME for a Hugging Face detector.
    """
    path = search.find_model(model)
    with show_progress_bar("Labeling") as on_progress:
        result = pipelines.label_images(
            path,
            sources,
            out,
            format=format,
            classes=classes,
            min_score=min_score,
            options=model_options,
            device=device,
            on_progress=on_progress,
            on_skip=report_skip,
        )
    if as_json:
        print_json(result)
    else:
        counts = ", ".join(f"{n:,} {name}" for name, n in result.box_counts.items() if n)
        images = pluralize(result.image_count, "model-labelled image")
        click.echo(f"Wrote {images} to {out}, with {counts or 'no box'}.")
    print_message(f"{result.review_file} lists the images that most need review first.")
