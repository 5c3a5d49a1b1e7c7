"""Resolves and validates the user's settings before any training starts."""

from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace

from ...blocks.config import Candidate, Choice
from ...blocks.errors import InputError, get_registered
from ...blocks.overrides import parse_choice
from ...blocks.plugins import check_block_digests, check_importable
from ...pipelines.data.config import DataChoice, Preprocessing
from ...pipelines.data.dataset import Dataset
from ...pipelines.data.loader import summarize_dataset
from ...pipelines.data.membership import read_membership
from ...pipelines.data.mirror_classes import find_mirror_classes
from ...pipelines.data.synthetic import get_synthetic_dataset
from ...pipelines.energy import TargetInfo
from ...pipelines.models.precision import Precision
from ...pipelines.utils.formatting import pluralize
from ..config.search_space import SPACES, WIDE, SearchSpace, is_ordered
from ..config.settings import StudySettings
from ..storage.schema import StudyKind
from ..storage.study_storage import StudyStorage
from .callbacks import Observer

SYNTHETIC_NOTE = "Without --data, these are synthetic scenes. Scores on real images will differ."
MIN_RELIABLE_VALIDATION_COUNT = 20


def resolve_data(choice: DataChoice | None) -> DataChoice:
    """Return `choice` with absolute paths, or the synthetic dataset if it is None."""
    return (choice or DataChoice(str(get_synthetic_dataset()))).make_absolute()


def reload_dataset(data: DataChoice, directory: Path, preprocessing: Preprocessing) -> Dataset:
    """Load `data` with the split and `preprocessing` of the study or model in `directory`."""
    return data.reload(preprocessing, read_membership(directory))


def report_dataset(dataset: Dataset, is_synthetic: bool, observer: Observer) -> None:
    """Send the summary of `dataset` to `observer`, with a caveat if `is_synthetic`."""
    counts, *notes = summarize_dataset(dataset)
    if (val_count := len(dataset.splits["val"])) < MIN_RELIABLE_VALIDATION_COUNT:
        notes.append(
            f"With only {pluralize(val_count, 'validation image')}, scores and thresholds are "
            "uncertain. Label more images, or list more of them in a `val` split."
        )
    for line in counts, *([SYNTHETIC_NOTE] if is_synthetic else notes):
        observer.say(line)


def choose_flip(dataset: Dataset) -> tuple[float | None, str]:
    """Return the `flip` that `dataset` needs (None for the default), and a message with why."""
    if not (pair := find_mirror_classes(dataset)):
        return None, "Horizontal flips are on, as no two classes are mirror images."
    reason = f"the classes {pair[0]!r} and {pair[1]!r} are mirror images"
    return 0.0, f"Horizontal flips are off (flip=0), as {reason}. --set flip=0.5 turns them on."


def resolve_search_space(settings: StudySettings, parent: Candidate | None = None) -> SearchSpace:
    """Return the space that `settings` names, overridden by its axes and fixed choices.

    With the `parent` from `--init`, the space starts at it, and has only its backbone.

    Raises:
        InputError: The space, a key or a value is unknown, an axis is empty, or `epochs` varies.
    """
    space = get_registered("--space", settings.space, SPACES)
    space = _center_space(space, parent) if parent else space
    axes = space.axes | settings.config.space | {k: (v,) for k, v in settings.fixed.items()}
    if len(epochs := list(axes.get("epochs", ()))) > 1:
        raise InputError(f"A study has one schedule, so `epochs` takes one value, not {epochs}.")
    axes = {key: _parse_axis(key, values) for key, values in axes.items()}
    check_importable((key, value) for key, axis in axes.items() for value in axis)
    return replace(space, axes=axes, varies_epochs=space.inherits and not epochs)


def _center_space(space: SearchSpace, parent: Candidate) -> SearchSpace:
    choices, axes = asdict(parent.architecture) | {"loss": parent.recipe.loss}, dict(space.axes)
    del choices["image_size"]
    for key, value in choices.items():
        others = () if key in ("backbone", "pretrained", "width") else axes.get(key, ())
        axes[key] = *(v for v in others if key != "depth" or v < value), value  # pyright: ignore
    return replace(space, axes=axes, parent_choices=parent.config)


def resolve_precision(name: str, target: TargetInfo) -> Precision | None:
    """Return the precision that `--precision` names, or None for "auto".

    Raises:
        InputError: `name` is unknown, or is INT8 while `target` is not a CPU.
    """
    precision = get_registered("--precision", name, {"auto": None} | {str(p): p for p in Precision})
    if precision == Precision.INT8 and target.provider != "cpu":
        raise InputError(f"--precision int8 needs a CPU target, but --target is {target.name}.")
    return precision


def _parse_axis(key: str, values: tuple[Choice, ...]) -> tuple[Choice, ...]:
    if not values:
        raise InputError(f"The space has no value for {key}. List one or more.")
    axis = tuple(dict.fromkeys(parse_choice(key, value) for value in values))
    return tuple(sorted(axis, key=lambda n: float(n or 0))) if is_ordered(axis) else axis


def build_resume_keys(
    kind: StudyKind,
    classes: tuple[str, ...],
    fingerprint: object,
    seed: int,
    target: TargetInfo,
    precision: Precision | None,
) -> dict[str, object]:
    """Return the resume keys that every study has. `fingerprint` identifies the dataset."""
    target_keys = {f"target {name}": value for name, value in asdict(target).items()}
    keys = {"kind": kind, "classes": classes, "data": fingerprint, "seed": seed}
    return keys | {"precision": precision or "auto"} | target_keys


def build_changed_flags_error(directory: Path, flags: str) -> InputError:
    """Return the error for resuming the run in `directory` without its original `flags`."""
    return InputError(f"{directory} was started with {flags}. Repeat that, or start another run.")


def check_resumable(storage: StudyStorage, keys: dict[str, object], space: SearchSpace) -> None:
    """Raise InputError unless the resume `keys` and `space` match the plan in `storage`.

    Trials are comparable only if every run of a study has the same data, space, target and plugins.
    """
    for score in storage.read_scores():
        check_block_digests(score.training.block_digests, f"{storage.name}/{score.trial}")
    plan = storage.plan
    # The plan's typed fields replace their stored keys, so that a new field gets its default.
    stored = {key: v for key, v in plan.resume_keys.items() if not key.startswith("target ")}
    stored |= build_resume_keys(
        plan.kind, plan.classes, stored.get("data"), plan.seed, plan.target, plan.precision
    )
    stored, current = stored | plan.requested_axes, keys | space.axes
    if "depth" not in stored and current.get("depth") == WIDE.axes["depth"]:
        del current["depth"]  # a format 1 study keeps its space, which lacks this axis
    # A planned key may be unset, or set to the planned value.
    for key in {"epochs", "image_size"} | (plan.space.axes.keys() - plan.requested_axes.keys()):
        planned = plan.space.axes[key]
        if current.setdefault(key, planned) == planned or key not in stored:
            stored[key] = planned
    stored, current = (msgspec.json.decode(msgspec.json.encode(side)) for side in (stored, current))
    changes = [
        "the images or labels have changed"
        if key == "data"
        else f"{key} was {stored.get(key, 'not set')} and is now {current.get(key, 'not set')}"
        for key in stored | current
        if stored.get(key) != current.get(key)
    ]
    if changes:
        raise InputError(
            f"Cannot resume {storage.name}: {'; '.join(changes[:4])}. "
            "Use its original settings, or start another study with --name."
        )
