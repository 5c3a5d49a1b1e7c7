"""`lpsearch eval`: evaluate a trained model on a dataset."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import click
from msgspec.structs import asdict

from ... import pipelines, search
from ...blocks.errors import InputError
from ...pipelines.data.config import DataChoice
from ...pipelines.evaluation.operating_points import find_shortfall
from ...pipelines.evaluation.results import Assessment, ConfusionCount, DetectionError
from ...pipelines.inference.options import ModelOptions
from ...pipelines.utils.formatting import pluralize
from ...pipelines.utils.serialization import compute_digest
from ...search.reporting.confusion import build_confusion_table
from ...search.reporting.table import Cell, Table, build_table
from .. import model_options, options
from ..output import print_json, print_message, print_tables
from ..progress import report_skip
from ..sheets import save_sheet

CLASS_KEYS = "name", "boxes", "ap50_95", "precision", "recall", "min_score"


@click.command("eval", epilog="Example: lpsearch eval my-model --data photos/ --split test")
@click.argument("model")
@options.data(required=True, help=options.DATA_HELP)
@options.images
@options.classes
@click.option("--split", help="train, val or test. Default: val, or else test, or else all images.")
@model_options.min_recall
@click.option(
    "--gallery",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The .jpg or .png file for the worst errors. Default: a file in the cache.",
)
@model_options.add_model_options
@options.device
@options.plugins_config
@options.as_json
def evaluate_model(
    model: str,
    data: tuple[str, ...],
    images: str | None,
    classes: tuple[str, ...] | None,
    split: str | None,
    min_recall: dict[str, float] | None,
    gallery: Path | None,
    model_options: ModelOptions,
    device: str | None,
    as_json: bool,
) -> None:
    """Evaluate a model on the images of a dataset that it was not trained on.

    MODEL may also be another tool's ONNX file, or hf:NAME. If --data has images or videos and no
    box, they are taken as empty frames, and the false positives are counted.
    """
    from ...pipelines.data.formats.registry import NoLabelsError
    from ...pipelines.inference.sources import find_dataset_root, has_media_only

    def evaluate_empty_frames(sources: list[Path]) -> None:
        if min_recall:
            raise InputError("--min-recall needs labeled objects, and --data has none.")
        result = pipelines.count_false_positives(
            path,
            sources,
            classes=classes,
            options=model_options,
            device=device,
            on_skip=report_skip,
        )
        _print_false_positives(result, gallery, as_json)

    path = search.find_model(model)
    try:
        dataset, split = pipelines.load_split(DataChoice(data, images, classes), split)
    except NoLabelsError:
        if split or not all(map(has_media_only, sources := [*map(Path, data)])):
            raise
        for root in filter(None, map(find_dataset_root, sources)):
            raise InputError(f"These images are part of a dataset. Pass --data {root}.") from None
        print_message("There are no labels, so every image is taken as an empty frame.")
        evaluate_empty_frames(sources)
        return
    for line in pipelines.summarize_dataset(dataset):
        print_message(line)
    if not any(len(sample.labels) for samples in dataset.splits.values() for sample in samples):
        print_message("There are no boxes, so every image is taken as an empty frame.")
        evaluate_empty_frames([sample.image for sample in dataset.splits[split]])
        return
    assessment = pipelines.score_model(
        path, dataset, split, device, options=model_options, min_recall=min_recall
    )
    print_message(" ".join([_describe_images(assessment, split), *assessment.notes]))
    if assessment.errors:
        pixels = pipelines.draw_error_gallery(assessment, dataset.preprocessing)
        gallery = save_sheet(pixels, gallery, "--gallery", compute_digest(assessment.errors))
    if as_json:
        print_json(_build_json(assessment))
    else:
        print_tables(
            _build_metric_table(assessment),
            _build_class_table(assessment),
            build_confusion_table(assessment),
        )
    if min_recall and (shortfall := find_shortfall(assessment, min_recall)):
        print_message(shortfall)
    if assessment.errors:
        print_message(f"The worst false positives and misses: {gallery}")


def _print_false_positives(
    result: pipelines.FalsePositives, gallery: Path | None, as_json: bool
) -> None:
    if (pixels := result.draw_gallery()) is not None:
        gallery = save_sheet(pixels, gallery, "--gallery", compute_digest(result))
        print_message(f"The worst false positives: {gallery}")
    if as_json:
        print_json(result)
        return
    click.echo(
        f"False positives per image: {result.false_positives_per_image:.3f}, with "
        f"{result.false_positives:,} in {result.images_with_false_positives:,} of "
        f"{pluralize(result.image_count, 'image')}."
    )
    for name, count in Counter(result.by_class).most_common():
        click.echo(f"  {name}: {count:,}")
    for worst in result.worst:
        frame = "" if worst.frame is None else f", frame {worst.frame}"
        click.echo(f"{worst.boxes[0].label} {worst.boxes[0].score:.2f} in {worst.image}{frame}")


def _build_json(assessment: Assessment) -> dict[str, object]:
    def name_labels(entry: ConfusionCount | DetectionError) -> Mapping[str, object]:
        labels = {"actual": entry.actual, "predicted": entry.predicted}
        return asdict(entry) | {
            k: assessment.classes[i].name for k, i in labels.items() if i is not None
        }

    keys = "map50_95_interval", "image_count", "excluded_image_count"
    return (
        asdict(assessment.accuracy)
        | {key: getattr(assessment, key) for key in keys}
        | {
            "classes": [
                {key: getattr(entry, key) for key in CLASS_KEYS} for entry in assessment.classes
            ],
            "confusion": [*map(name_labels, assessment.confusion)],
            "errors": [*map(name_labels, assessment.errors)],
        }
    )


def _describe_images(assessment: Assessment, split: str) -> str:
    scope = "" if split == "all" else f" of the {split} split"
    summary = f"Evaluated {pluralize(assessment.image_count or 0, 'image')}{scope}."
    if (excluded_count := assessment.excluded_image_count) is None:
        return f"{summary} The model predates the record of training images, so none is excluded."
    if not excluded_count:
        return summary
    count = pluralize(excluded_count, "image")
    return f"{summary} Excluded {count} that the model was trained on, counting near-duplicates."


def _build_metric_table(assessment: Assessment) -> Table:
    bounds = {"map50": assessment.map50_interval, "map50_95": assessment.map50_95_interval}
    return build_table(
        {
            "Metric": Cell(key, is_text=True),
            "Value": Cell.from_number(key, value, ".3f"),
            "95% interval": Cell("{:.3f}-{:.3f}".format(*bounds[key]) if key in bounds else ""),
        }
        for key, value in asdict(assessment.accuracy).items()
    )


def _build_class_table(assessment: Assessment) -> Table:
    return build_table(
        {
            "Class": Cell(accuracy.name, is_text=True),
            "Boxes": Cell.from_number("boxes", accuracy.boxes, ","),
            "AP50-95": Cell.from_number("ap50_95", accuracy.ap50_95, ".3f"),
            "Precision": Cell.from_number("precision", accuracy.precision, ".3f"),
            "Recall": Cell.from_number("recall", accuracy.recall, ".3f"),
            "Threshold": Cell.from_number("min_score", accuracy.min_score, ".3f"),
        }
        for accuracy in assessment.classes
    )
