"""The flags that set the fields of `StudySettings`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from ..blocks.errors import InputError
from ..pipelines.data.config import DataChoice
from ..pipelines.models.precision import Precision
from ..search.config.constraints import parse_duration
from ..search.config.settings import Config, StudySettings, read_config
from . import model_options, options
from .options import POSITIVE_INT, Command

_data = options.data(help=f"{options.DATA_HELP} Default: a synthetic dataset.")
_space = click.option("--space", default="wide", help="wide (default), or paper (48 candidates).")
_seed = click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, help="Default: 0.")
_time = click.option(
    "--time",
    "seconds",
    metavar="30m",
    callback=lambda _, __, text: None if text is None else parse_duration(text),
    help="The time budget, summed over all runs. Default: 1h.",
)
_precision = click.option(
    "--precision",
    type=click.Choice(["auto", *map(str, Precision)], case_sensitive=False),
    default="auto",
    help="What to deploy. Default: whichever uses less energy on the target.",
)
OPTIONS_BY_FIELD = {
    "data": [_data, options.images, options.classes],
    "init": [click.option("--init", metavar="MODEL", help="Start from these trained weights.")],
    "unlabeled": [
        click.option(
            "--unlabeled",
            multiple=True,
            metavar="PATH",
            help="Images and videos to train on too, model-labelled.",
        )
    ],
    "teacher": [
        click.option(
            "--teacher",
            metavar="MODEL",
            help="What labels them: a model, an ONNX file or hf:NAME. Default: one is trained.",
        )
    ],
    "baselines": [
        click.option(
            "--baseline",
            "baselines",
            multiple=True,
            metavar="FILE.onnx",
            help="Your present detector, to compare with.",
        )
    ],
    "model_options": [model_options.add_model_options],
    "name": [click.option("--name", help="Default: derived from the command, dataset and space.")],
    "space": [_space],
    "seconds": [_time],
    "trials": [click.option("--trials", type=POSITIVE_INT, help="Trials to train, over all runs.")],
    "epochs": [click.option("--epochs", type=POSITIVE_INT, help="Epochs of the full schedule.")],
    "image_size": [click.option("--image-size", type=int, help="The longer side, in pixels.")],
    "precision": [_precision],
    "seed": [_seed],
    "from_scratch": [click.option("--from-scratch", is_flag=True, help="Use no ImageNet weights.")],
    "device": [options.device],
    "workers": [click.option("--workers", type=POSITIVE_INT, help="Trials to train in parallel.")],
    "ray": [click.option("--ray", metavar="ADDRESS", help="Train on this Ray cluster.")],
    "limits": [options.add_limit_options],
    "min_recall": [model_options.min_recall],
    "target": [options.add_target_options],
    "frame_size": [options.frame_size],
    "config": [
        options.config(help="A file with `plugins`, `space`, `set` or `ablation`."),
        click.option("--set", "choices", multiple=True, metavar="KEY=VALUE", help="Fix a choice."),
    ],
}


def add_settings_options(*fields: str) -> Callable[[Command], Command]:
    """Return a decorator that adds flags, and passes them to the command as `settings`.

    Args:
        fields: Keys of `OPTIONS_BY_FIELD`, in the order of `--help`. They must include "config".
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**flags: Any) -> Any:
            values = {field: flags.pop(field) for field in fields}
            if "data" in values:
                images, classes = flags.pop("images"), flags.pop("classes")
                if values.get("unlabeled") and not values["data"]:
                    values["classes"], classes = classes, None
                values["data"] = _parse_data(values["data"], images, classes)
            values["config"] = _parse_config(values["config"], flags.pop("choices"))
            return command(settings=StudySettings(**values), **flags)

        decorators = [option for field in fields for option in OPTIONS_BY_FIELD[field]]
        return functools.reduce(lambda inner, option: option(inner), reversed(decorators), wrapper)

    return decorate


def _parse_data(
    paths: tuple[str, ...], images: str | None, classes: tuple[str, ...] | None
) -> DataChoice | None:
    if not paths and (images or classes):
        raise InputError("--images and --classes need --data.")
    return DataChoice(paths, images, classes) if paths else None


def _parse_config(path: Path | None, assignments: tuple[str, ...]) -> Config:
    """Read the config file at `path`, if any, and apply the `--set` flags in `assignments`."""
    config = read_config(path) if path else Config()
    choices = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise InputError(f"--set {assignment} lacks a value. Write it as --set neck=dw.")
        key = key.strip().replace("-", "_")
        if choices.setdefault(key, value.strip()) != value.strip():
            raise InputError(f"--set gives {key} two values, {choices[key]} and {value}. Keep one.")
    return replace(config, set=config.set | choices)
