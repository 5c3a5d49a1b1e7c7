"""The flags for another tool's model, and for per-class recall."""

from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

import click

from ..pipelines.inference.options import ModelOptions
from .options import POSITIVE_INT, Command

LAYOUT_NAMES = "yolov5", "yolov8", "end-to-end", "yolox", "d-fine", "rf-detr", "ultralytics-detr"


def _parse_class_names(
    _: click.Context, __: click.Parameter, text: str | None
) -> tuple[str, ...] | str | None:
    if text is None or text.lower() == "coco":
        return text and "coco"
    if "," in text or not (Path(text).is_file() or Path(text).suffix in (".txt", ".names")):
        return tuple(name.strip() for name in text.split(","))
    from ..pipelines.data.files import read_text

    return tuple(name.strip() for name in read_text(Path(text)).rstrip().splitlines())


def _parse_pairs(values: tuple[str, ...], example: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for pair in (pair for value in values for pair in value.split(",")):
        key, _, value = map(str.strip, pair.rpartition("="))
        if not (key and value):
            raise click.BadParameter(f"{pair!r} is not of the form {example}.")
        if pairs.setdefault(key, value) != value:
            raise click.BadParameter(f"{key} has two values, {pairs[key]} and {value}.")
    return pairs


def _parse_min_recall(
    _: click.Context, __: click.Parameter, values: tuple[str, ...]
) -> dict[str, float] | None:
    if not values or values == ("none",):
        return {} if values else None
    pairs = _parse_pairs(values, "deer=0.9")
    with suppress(ValueError):
        return {name: float(value) for name, value in pairs.items()}
    raise click.BadParameter(f"{', '.join(values)} is not of the form deer=0.9.")


min_recall = click.option(
    "--min-recall",
    multiple=True,
    metavar="CLASS=X",
    callback=_parse_min_recall,
    help="Lower the class's threshold to reach this recall. Repeat it, or clear it with none.",
)


def add_model_options(command: Command) -> Command:
    """Add the flags of `ModelOptions`. `command` receives them as `model_options`."""

    @click.option(
        "--layout",
        type=click.Choice(LAYOUT_NAMES),
        metavar="NAME",
        help=f"Of another tool's ONNX file, if ambiguous: {', '.join(LAYOUT_NAMES)}.",
    )
    @click.option(
        "--class-names",
        metavar="A,B",
        callback=_parse_class_names,
        help="That file's classes, if it lacks them. Or a text file, or coco.",
    )
    @click.option(
        "--class-map",
        multiple=True,
        metavar="OLD=NEW",
        callback=lambda _, __, values: _parse_pairs(values, "motorcycle=motorbike"),
        help="Rename a model's classes to the dataset's.",
    )
    @click.option(
        "--input-size",
        type=POSITIVE_INT,
        metavar="N",
        help="For another tool's model that takes any size.",
    )
    @wraps(command)
    def wrapper(*args: Any, **flags: Any) -> Any:
        values = {name: flags.pop(name) for name in ModelOptions.__struct_fields__}
        return command(*args, model_options=ModelOptions(**values), **flags)

    return wrapper
