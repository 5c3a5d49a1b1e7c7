"""The rows of an ablation: the paper's, user-defined ones, or swaps around a trial."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from ...blocks.config import Candidate, Choice, Choices
from ...blocks.detector import Detector
from ...blocks.errors import InputError, build_unknown_name_error
from ...blocks.overrides import apply_overrides
from ...blocks.plugins import check_importable
from ...blocks.presets import PAPER_ROWS, PRESETS
from ..config.settings import Changes, StudySettings
from ..engine.callbacks import Observer
from ..storage.model_resolver import (
    PresetModel,
    TrialModel,
    get_training_candidate,
    has_explicit_flip,
    resolve_trainable_model,
    resolve_trial,
)
from . import paper
from .rows import describe_choices

SCHEDULE_KEYS = "epochs", "image_size"  # the planner sets those that the baseline omits
MAX_NAME_LENGTH = 60
MAX_SWAP_COUNT = 12  # exceeded only if necessary to give every hyperparameter one swap


class AblationVariant(NamedTuple):
    """One ablation row, with the name of the row that it is compared to.

    `choices` are not normalized, so a row that changes the backbone gets that backbone's default
    stride and pretrained weights.
    """

    name: str
    parent: str | None
    choices: dict[str, Choice]

    def build_candidate(self, schedule: Choices | None = None) -> Candidate:
        """Return the normalized candidate. `schedule` supplies values that `choices` lacks.

        Raises:
            InputError: A hyperparameter or its value is invalid.
        """
        try:
            return apply_overrides(Candidate(), dict(schedule or {}) | self.choices)
        except InputError as error:
            raise InputError(f"In the row {self.name}: {error}") from error

    def derive_variant(self, name: str, change: Choices) -> AblationVariant:
        """Return the child row `name`, which applies the overrides `change` to this row."""
        return AblationVariant(name, self.name, self.choices | dict(change))


def build_paper_variants(settings: StudySettings) -> list[AblationVariant]:
    """Return the paper's rows, with the overrides of `settings`.

    Raises:
        InputError: `settings` fixes a hyperparameter that the rows vary.
    """
    if conflicts := [key for key in paper.BLOCKS if key in settings.fixed]:
        raise InputError(
            f"The paper's rows differ in {conflicts[0]}, so it can't be set for all of them. "
            "To define custom rows, add `ablation` to --config."
        )
    rows = {name: _get_model_choices(name, settings) | settings.fixed for name in PAPER_ROWS}
    return [AblationVariant(name, paper.PARENTS.get(name), row) for name, row in rows.items()]


def build_custom_variants(ablation: Changes, settings: StudySettings) -> list[AblationVariant]:
    """Return the baseline of `ablation`, or else the paper's rows, followed by its changes.

    Raises:
        InputError: There are no changes, or a row name, parent or baseline is invalid.
    """
    if not ablation.changes:
        raise InputError("`ablation` has no changes. Add one, such as `light: {neck: dw}`.")
    baseline = ablation.baseline
    initial = (
        build_paper_variants(settings)
        if baseline is None
        else [_build_baseline(baseline, settings)]
    )
    variants = {variant.name: variant for variant in initial}
    for name, change in ablation.changes.items():
        _validate_row_name(name, variants)
        change = dict(change)
        parent = str(change.pop("from", list(variants)[-1 if ablation.cumulative else 0]))
        if parent not in variants:
            hint = f"`from` in the row {name} must name a row above it."
            raise build_unknown_name_error("row", parent, variants, hint)
        if settings.from_scratch:
            change["pretrained"] = False
        variants[name] = variants[parent].derive_variant(name, change)
    return list(variants.values())


def _get_model_choices(
    name: str, settings: StudySettings, usage: str = "baseline: {}"
) -> dict[str, Choice]:
    """Return the hyperparameters of the MODEL `name`. A preset's exclude the schedule keys."""
    model = resolve_trainable_model(name, settings.root, usage)
    choices = get_training_candidate(model).config
    if not has_explicit_flip(model):
        del choices["flip"]
    if isinstance(model, PresetModel):
        return {key: value for key, value in choices.items() if key not in SCHEDULE_KEYS}
    if apply_overrides(model.candidate, {"finest_stride": None}) == model.candidate:
        choices["finest_stride"] = None  # the default, so a row's new backbone gets its own
    if isinstance(model, TrialModel):
        choices |= {k: v for k, v in model.trial.choices.items() if k not in SCHEDULE_KEYS}
    if settings.seconds:
        del choices["epochs"]
    return choices


def validate_variants(variants: list[AblationVariant]) -> None:
    """Check that `variants`, whose first is the baseline, are distinct and can be built.

    Raises:
        InputError: They are not, or a row sets a schedule key that the baseline does not.
    """
    names: dict[Candidate, str] = {}
    for variant in variants:
        for key in SCHEDULE_KEYS:
            if key in variant.choices and key not in variants[0].choices:
                raise InputError(
                    f"The row {variant.name} sets {key}, so the baseline must set it too. "
                    f"Pass --{key.replace('_', '-')}."
                )
        if (duplicate := names.setdefault(variant.build_candidate(), variant.name)) != variant.name:
            raise InputError(
                f"The rows {duplicate} and {variant.name} are the same model, ignoring "
                "inapplicable hyperparameters. Change or remove one of them."
            )
        check_importable(variant.choices.items())
        if message := _get_build_error(variant):
            raise InputError(f"The row {variant.name} can't be built. {message}")


def _get_build_error(variant: AblationVariant) -> str | None:
    architecture = variant.build_candidate().architecture
    try:
        Detector(architecture, num_classes=1)
    except InputError as error:
        return str(error)
    except Exception as error:  # a plugin's block may raise anything
        return f"{type(error).__name__}: {error}"
    return None


def _build_baseline(baseline: str | Choices, settings: StudySettings) -> AblationVariant:
    choices = {"from": baseline} if isinstance(baseline, str) else dict(baseline)
    model = str(choices.pop("from", "yolov5s"))
    name = model if model in PRESETS and not choices else "baseline"
    choices = _get_model_choices(model, settings) | choices | settings.fixed
    return AblationVariant(name, None, choices)


def _validate_row_name(name: str, existing_names: Collection[str]) -> None:
    if name in existing_names:
        raise InputError(f"Duplicate row name {name!r} in `changes`. Rename that row.")
    if not (name.strip() and name.isprintable() and len(name) <= MAX_NAME_LENGTH):
        raise InputError(
            f"Invalid row name {name!r}. Use 1 to {MAX_NAME_LENGTH} characters on one line."
        )


def inherit_trial_dataset(trial: str, settings: StudySettings) -> StudySettings:
    """Return `settings` with the dataset of the study of `trial`, unless they specify one."""
    plan = _require_trial(trial, settings).study.plan
    return settings if settings.data or plan.synthetic else replace(settings, data=plan.data)


def build_variants_around(
    trial: str, settings: StudySettings, observer: Observer
) -> list[AblationVariant]:
    """Return `trial` as the baseline, followed by rows that each swap one hyperparameter.

    Swaps are selected round-robin over the hyperparameters, up to `MAX_SWAP_COUNT`.

    Args:
        trial: A trial's name, as `STUDY/12`.
        settings: Its `config.space` replaces the study's axes. Fixed keys are not swapped.
        observer: Is told which swaps were omitted.

    Raises:
        InputError: `trial` is not an fp32 trial, or no swap is possible.
    """
    model = _require_trial(trial, settings)
    choices = _get_model_choices(trial, settings, usage="lpsearch ablate --around {}")
    baseline = AblationVariant(f"trial-{model.trial.number}", None, choices | settings.fixed)
    axes = model.study.plan.space.axes | settings.config.space
    keys = [key for key in axes if key not in settings.fixed and key != "epochs"]
    swaps_by_key = [list(_generate_swaps(baseline, key, axes[key])) for key in keys]
    interleaved = [swap for group in itertools.zip_longest(*swaps_by_key) for swap in group if swap]
    if not interleaved:
        raise InputError(
            f"The search space of {model.study.name} has no other value for any hyperparameter "
            f"of {trial}. List values under `space` in --config."
        )
    kept = interleaved[: max(MAX_SWAP_COUNT, sum(map(bool, swaps_by_key)))]
    if omitted := interleaved[len(kept) :]:
        observer.say(
            f"The ablation is limited to {len(kept)} swaps, and omits "
            f"{', '.join(swap.name for swap in omitted)}. Select others with `space` in --config."
        )
    return [baseline, *(swap for swaps in swaps_by_key for swap in swaps if swap in kept)]


def _require_trial(trial: str, settings: StudySettings) -> TrialModel:
    if not (model := resolve_trial(trial, settings.root)):
        raise InputError(f"--around takes a trial, as STUDY/12, not {trial}. See `lpsearch front`.")
    return model


def _generate_swaps(
    baseline: AblationVariant, key: str, axis: Sequence[Choice]
) -> Iterator[AblationVariant]:
    """Yield the distinct, buildable swaps of `key` along `axis`, nearest numeric values first."""
    seen = {candidate := baseline.build_candidate()}
    for value in sorted(axis, key=partial(_compute_distance, candidate.config.get(key))):
        swap = baseline.derive_variant(describe_choices({key: value}), {key: value})
        if swap.build_candidate() not in seen and not _get_build_error(swap):
            seen.add(swap.build_candidate())
            yield swap


def _compute_distance(a: Choice, b: Choice) -> float:
    return abs(a - b) if isinstance(a, int | float) and isinstance(b, int | float) else 0
