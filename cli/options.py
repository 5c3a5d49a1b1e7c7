"""Option decorators that several commands share, so that a flag means the same everywhere."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any

import click

from ..blocks.errors import InputError
from ..blocks.plugins import load_plugins
from ..pipelines.data.frame_spec import FrameSize, FrameSpec
from ..pipelines.energy import TargetSettings
from ..search.config.constraints import Limits
from ..search.config.settings import read_config

Command = Callable[..., Any]
POSITIVE_INT = click.IntRange(min=1)
DIRECTORY = click.Path(file_okay=False, path_type=Path)
DATA_HELP = "A directory, a YAML, JSON or XML file, a zip, or voc2007. Repeat it to merge datasets."


def _parse_classes(_: click.Context, __: click.Option, text: str | None) -> tuple[str, ...] | None:
    return tuple(name.strip() for name in text.split(",")) if text else None


def _parse_frame_size(_: click.Context, __: click.Parameter, text: str | None) -> FrameSize | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d{1,9})[xX\u00d7](\d{1,9})", text)):
        raise click.BadParameter(f"{text} is not WIDTHxHEIGHT, such as 1280x720.")
    frame = FrameSpec(int(match[1]), int(match[2]))
    return frame.width, frame.height


def _parse_limit(_: click.Context, option: click.Parameter, text: str | None) -> float | None:
    """Parse a positive number, which for `--max-params` may have a suffix, as in 500k or 1.5M.

    `none` is parsed as infinity, which clears a stored limit.
    """
    if text is None:
        return None
    if text.lower() == "none":
        return math.inf
    factor = {"k": 1e3, "m": 1e6}.get(text[-1:].lower(), 1) if option.name == "params" else 1
    with suppress(ValueError):
        if 0 < (limit := factor * float(text[:-1] if factor > 1 else text)) < math.inf:
            return math.ceil(limit) if option.name == "params" else limit
    raise click.BadParameter(f"{text} is not a number above 0, or `none`.")


as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
data = partial(click.option, "--data", multiple=True, metavar="PATH")
out = partial(click.option, "--out", type=DIRECTORY, metavar="DIR")
config = partial(click.option, "--config", type=click.Path(path_type=Path), metavar="FILE.yaml")
plugins_config = config(
    expose_value=False,
    callback=lambda _, __, path: path and load_plugins(read_config(path).plugins),
    help="A file whose `plugins` register the model's custom blocks.",
)
images = click.option(
    "--images", type=click.Path(), metavar="DIR", help="The images, if the labels omit their path."
)
classes = click.option(
    "--classes", metavar="A,B", callback=_parse_classes, help="Keep only these classes."
)
device = click.option("--device", help="cpu, cuda[:N] or mps. Default: a GPU if there is one.")


class FrameRate(click.FloatRange):
    """A positive number, which may be a fraction such as 1/60."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        with suppress(ValueError, ZeroDivisionError):
            numerator, denominator = map(float, str(value).split("/"))
            value = numerator / denominator
        return super().convert(value, param, ctx)


fps = click.option(
    "--fps",
    type=FrameRate(min=0, min_open=True),
    metavar="N",
    help="Also report the mean power at this frame rate, such as 30 or 1/60, with idle time.",
)
battery_wh = click.option(
    "--battery-wh", type=float, metavar="WH", help="With --fps, also report days on this battery."
)
sleep_watts = click.option(
    "--sleep-watts",
    type=float,
    metavar="W",
    help="The power between frames. Default: the idle power.",
)
sources = click.argument(
    "sources", metavar="SOURCE...", nargs=-1, required=True, type=click.Path(path_type=Path)
)
min_score = click.option(
    "--min-score", type=float, metavar="X", help="Score threshold. Default: the model's."
)
frame_size = click.option(
    "--frame-size",
    metavar="WxH",
    callback=_parse_frame_size,
    help="The camera frame that costs and limits apply to. Default: the dataset's median size.",
)


def add_target_options(command: Command) -> Command:
    """Add the target's flags. `command` receives them as `target`, or None if none is given."""

    @click.option("--target", help="Where to measure: cpu (default), cuda[:N] or ssh://user@host.")
    @click.option("--runtime", help="onnxruntime (default), openvino, ncnn, litert or auto.")
    @click.option("--provider", help="ONNX Runtime's execution provider: cpu, cuda or tensorrt.")
    @click.option("--threads", type=int, help="Inference threads on the target. Default: 1.")
    @click.option("--power-log", metavar="FILE", help="A live CSV log of the target's watts.")
    @click.option("--power-column", metavar="NAME", help="The log's column, if it has several.")
    @wraps(command)
    def wrapper(*args: Any, **flags: Any) -> Any:
        values = {name: flags.pop(name) for name in TargetSettings.__struct_fields__}
        values = {name: value for name, value in values.items() if value is not None}
        return command(*args, target=TargetSettings(**values) if values else None, **flags)

    return wrapper


def add_limit_options(command: Command) -> Command:
    """Add the `--max-*` flags. `command` receives them as one argument, `limits`."""
    limit = partial(click.option, callback=_parse_limit)

    @limit("--max-energy", "energy_mj", metavar="MJ", help="Maximum mJ per frame, or none.")
    @limit("--max-latency", "latency_ms", metavar="MS", help="Maximum ms per frame, or none.")
    @limit("--max-params", "params", metavar="N", help="Maximum parameters (500k), or none.")
    @wraps(command)
    def wrapper(*args: Any, **flags: Any) -> Any:
        limits = Limits(**{name: flags.pop(name) for name in Limits.__struct_fields__})
        return command(*args, limits=limits, **flags)

    return wrapper


def check_one_format(as_json: bool, as_csv: bool) -> None:
    """Raise `InputError` if both `--json` and `--csv` are set."""
    if as_json and as_csv:
        raise InputError("--json and --csv both write to stdout. Pass one of them.")
