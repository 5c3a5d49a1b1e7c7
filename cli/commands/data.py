"""`lpsearch data`: statistics, problems and a contact sheet of a dataset."""

from pathlib import Path
from typing import TYPE_CHECKING

import click
from msgspec.structs import asdict

from ... import pipelines
from ...pipelines.data.config import DataChoice
from ...search.reporting.table import Cell, Row, Table, build_table
from .. import options
from ..output import print_json, print_message, print_tables
from ..sheets import save_sheet

if TYPE_CHECKING:
    from ...pipelines.data.summary import BoxSizes, DatasetDescription


@click.command("data", epilog="Example: lpsearch data photos.zip")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@options.images
@options.classes
@click.option(
    "--sheet",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The .jpg or .png file for the contact sheet. Default: a file in the cache.",
)
@options.as_json
def describe_dataset(
    paths: tuple[str, ...],
    images: str | None,
    classes: tuple[str, ...] | None,
    sheet: Path | None,
    as_json: bool,
) -> None:
    """Summarize a dataset as training would load it.

    PATH is a directory, a YAML, JSON or XML file, a zip, or voc2007. Several are merged.
    """
    from ...pipelines.data.splits import NotTrainableError

    data = DataChoice(paths, images, classes)
    try:
        dataset = data.load()
    except NotTrainableError as error:
        print_message(f"This dataset cannot be used for training. {error}")
        dataset = data.load(for_training=False)
    description = pipelines.describe_dataset(dataset)
    sheet = save_sheet(pipelines.contact_sheet(dataset), sheet, "--sheet", dataset.fingerprint)
    if as_json:
        print_json(asdict(description) | {"contact_sheet": str(sheet)})
        return
    print_tables(_build_class_table(description, f"{dataset.name}: {dataset.format} format"))
    click.echo(f"Problems skipped: {len(dataset.problems) or 'none'}")
    for problem in dataset.problems:
        click.echo(f"  {problem}")
    click.echo(f"Contact sheet: {sheet}")


def _build_class_table(description: DatasetDescription, caption: str) -> Table:
    def build_row(name: str, counts: dict[str, int], sizes: BoxSizes | None = None) -> Row:
        row = {"Class": Cell(name, is_text=True)}
        row |= {split: Cell(f"{count:,}") for split, count in counts.items()}
        for key in "p5", "p50", "p95":
            row[f"Size {key}"] = Cell(f"{getattr(sizes, key):.1%}" if sizes else "")
        return row

    classes, splits = description.boxes_per_class.items(), description.splits.items()
    rows = [build_row(name, counts, description.box_sizes.get(name)) for name, counts in classes]
    rows.append(build_row("Total boxes", {name: split.boxes for name, split in splits}))
    rows.append(build_row("Total images", {name: split.images for name, split in splits}))
    size_note = "Box sizes are percentiles, in % of the image's longer side."
    return build_table(rows, [size_note, *description.notes], caption=caption)
