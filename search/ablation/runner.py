"""The steps that turn an ablation's variants into a study with fixed trials."""

from functools import partial

from msgspec.structs import replace

from ...blocks.config import Architecture, Candidate
from ...blocks.detector import Detector
from ...blocks.errors import InputError
from ...pipelines.data.input_shape import SQUARE, compute_input_shape
from ...pipelines.energy import TargetSettings, open_meter
from ...pipelines.models import complexity
from ...pipelines.models.device import select_device
from ...pipelines.utils.serialization import compute_digest
from ..config.search_space import Axes, SearchSpace
from ..config.settings import StudySettings
from ..engine.callbacks import Observer
from ..engine.context import StudyContext, StudySpec
from ..engine.planner import plan_rows
from ..storage.study_storage import StudyStorage
from . import paper
from .metadata import AblationMetadata, Complexity, read_ablation_metadata, write_ablation_metadata
from .rows import describe_choices, diff_choices
from .variants import (
    SCHEDULE_KEYS,
    AblationVariant,
    build_custom_variants,
    build_paper_variants,
    build_variants_around,
)


def resolve_variants(
    settings: StudySettings, around: str | None, observer: Observer
) -> list[AblationVariant]:
    """Return the variants that the user requested, the baseline first.

    Args:
        settings: Its `config.ablation` defines the variants. The default is the paper's six.
        around: A trial such as `STUDY/12`, to vary its choices one at a time instead.
        observer: Is told which variations of `around` are omitted.

    Raises:
        InputError: The request is contradictory, or names an unknown model or row.
    """
    changes = settings.config.ablation
    if around and changes:
        raise InputError("--around and `ablation` in --config each define the rows. Give one.")
    if around:
        return build_variants_around(around, settings, observer)
    if changes:
        return build_custom_variants(changes, settings)
    if settings.config.space:
        raise InputError(
            "The paper's rows are fixed, so `space` in --config has no effect. Use `set` for "
            "choices that all rows share, or `ablation` for your own rows."
        )
    return build_paper_variants(settings)


def build_ablation_spec(
    settings: StudySettings, variants: list[AblationVariant], seeds: int
) -> StudySpec:
    """Return the spec of a study that trains each of `variants` with `seeds` seeds.

    Unless `variants` are the paper's, the study's default name ends with their hash.
    """
    resume_keys = _build_resume_keys(variants)
    is_default = resume_keys == _build_resume_keys(build_paper_variants(StudySettings()))
    space, device = _build_search_space(variants), select_device(settings.device)
    # The paper measured inference on the training device.
    target = settings.target or TargetSettings("cpu" if device == "mps" else device)
    with open_meter(device, *target.get_training_power_log(device)) as meter:
        exclusive_device = meter.source != "estimate"  # a hardware meter covers the whole device
    return StudySpec(
        kind="ablation",
        name="ablate-{data}" + ("" if is_default else f"-{compute_digest(resume_keys)[:6]}"),
        space=space,
        resume_keys=resume_keys,
        target=target,
        seconds=settings.seconds or (None if "epochs" in space.axes else settings.default_seconds),
        trials=seeds * len(variants),
        plan_space=partial(plan_rows, space, [variant.build_candidate() for variant in variants]),
        exclusive_device=exclusive_device,
        has_flip=any("flip" in variant.choices for variant in variants),
    )


def _build_resume_keys(variants: list[AblationVariant]) -> dict[str, object]:
    """Return sentences that fully define `variants`, except for the baseline's schedule.

    The sentences are a stored format and must not change by one character. The plan stores them,
    resuming compares them, and the ablation's default name contains their hash.
    """
    configs = {variant.name: variant.build_candidate().config for variant in variants}
    defaults = Candidate().config | {key: configs[variants[0].name][key] for key in SCHEDULE_KEYS}
    resume_keys: dict[str, object] = {}
    for variant in variants:
        before = configs[variant.parent] if variant.parent else defaults
        change = describe_choices(diff_choices(before, configs[variant.name]))
        resume_keys[f"the row {variant.name}"] = f"{variant.parent or 'the baseline'} with {change}"
    return resume_keys


def _build_search_space(variants: list[AblationVariant]) -> SearchSpace:
    """Return only the axes that the engine prepares for: epochs, image sizes and weights."""
    architectures = [variant.build_candidate().architecture for variant in variants]
    axes: Axes = {}
    if "epochs" in variants[0].choices:
        axes["epochs"] = (variants[0].build_candidate().recipe.epochs,)
    if "image_size" in variants[0].choices:
        axes["image_size"] = tuple(sorted({a.image_size for a in architectures}))
    if backbones := sorted({a.backbone for a in architectures if a.pretrained}):
        axes |= {"backbone": tuple(backbones), "pretrained": (True,)}
    return SearchSpace(axes)


def build_candidates(study: StudyStorage, variants: list[AblationVariant]) -> dict[str, Candidate]:
    """Return each of `variants` by name, with its open choices taken from the plan of `study`."""
    space = study.plan.space
    defaults = {"epochs": space.epochs, "image_size": space.image_sizes[-1]}
    if "flip" in space.axes:
        defaults |= {"flip": space.axes["flip"][0]}
    return {variant.name: variant.build_candidate(defaults) for variant in variants}


def record_metadata(
    context: StudyContext, variants: list[AblationVariant], from_paper: bool
) -> None:
    """Count the complexity of the `variants` that lack one, and store the `AblationMetadata`."""
    study = context.storage
    complexities = read_ablation_metadata(study).complexities if study.read_trials() else {}
    pending = {
        v.name: (v.build_candidate().architecture,) for v in variants if v.name not in complexities
    }
    jobs = context.executor.map(count_paper_complexity, list(pending.values()))
    for name, job in zip(pending, jobs, strict=True):
        if not job.exception():  # otherwise the row's trials fail too, and report the cause
            complexities[name] = job.result()
    parents = {variant.name: variant.parent for variant in variants if variant.parent}
    write_ablation_metadata(study, AblationMetadata(from_paper, parents, complexities))


def add_trials(study: StudyStorage, candidates: dict[str, Candidate], seed_count: int) -> None:
    """Add to `study` the missing trials of `candidates`, by row name, for `seed_count` seeds.

    All rows of one seed come first, so that an interrupted run still has complete tables.
    """
    existing = {(trial.row, trial.seed) for trial in study.read_trials()}
    for seed in range(study.plan.seed, study.plan.seed + seed_count):
        for name, candidate in candidates.items():
            if (name, seed) not in existing:
                study.add_trial(candidate, {}, name, seed)


def count_paper_complexity(architecture: Architecture) -> Complexity:
    """Return the complexity of `architecture` at the paper's image size and class count."""
    detector = Detector(replace(architecture, image_size=paper.IMAGE_SIZE), paper.NUM_CLASSES)
    input_shape = compute_input_shape(paper.IMAGE_SIZE, SQUARE, detector.strides[-1])
    return Complexity(*complexity.count_complexity(detector, input_shape))
