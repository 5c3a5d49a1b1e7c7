"""Recommends which model of a study to deploy, and explains why."""

from collections.abc import Mapping, Sequence
from itertools import compress
from pathlib import Path

from msgspec import Struct

from ...pipelines.data.frame_spec import FrameSize
from ...pipelines.energy import TargetSettings
from ...pipelines.evaluation.operating_points import (
    check_min_recall,
    describe_missed_classes,
    find_shortfall,
    select_operating_point,
)
from ...pipelines.evaluation.results import Assessment
from ...pipelines.models.precision import Precision
from ...pipelines.utils.formatting import format_command, pluralize
from ..config.constraints import Limits
from ..storage.study_storage import StudyStorage
from .baseline_comparison import match_baseline
from .descriptions import (
    describe_candidate,
    describe_closest,
    describe_meter,
    describe_ratio,
    describe_scope,
)
from .front import find_measured_frame, find_measured_target
from .pareto import compute_pareto_mask, find_knee
from .results import (
    Result,
    load_baseline_results,
    load_results,
    resolve_limits,
    select_effective_front,
)
from .selection import compute_selection_scores

LONGER_SCHEDULE_FACTOR = 3  # epoch multiplier to suggest for a model that has not converged
MIN_USABLE_MAP50_95 = 0.01


class Pick(Struct, frozen=True):
    """One recommended model, with its rationale and the commands to run next."""

    title: str
    result: Result
    reasons: list[str]  # complete sentences; the first summarizes the model's scores and costs
    export_command: str
    longer_command: str | None  # trains it for more epochs; None unless `result.still_rising`


class Recommendation(Struct, frozen=True):
    """The recommended models under `limits`. If `picks` is empty, `notes` gives the reason."""

    picks: list[Pick]  # the most accurate, then the knee and each baseline's match, if they differ
    references: list[Result]  # the baselines
    limits: Limits
    notes: list[str]


def recommend(
    name: str | None = None,
    *,
    target: TargetSettings | None = None,
    limits: Limits | None = None,
    frame_size: FrameSize | None = None,
    min_recall: Mapping[str, float] | None = None,
    root: Path = Path(),
) -> Recommendation:
    """Recommend the most accurate model within the limits, and the knee of the Pareto front.

    Both are selected by `Result.effective_mj` and `compute_selection_scores`. There are no picks
    for an ablation, or if no feasible model reaches `MIN_USABLE_MAP50_95`.

    Args:
        name: The study. Defaults to the most recently run.
        target: Selects the measurements to use. Defaults to the study's own target.
        limits: Replace all of the study's stored limits.
        frame_size: Replaces the study's frame size.
        min_recall: By class name, the recall that a model must reach at a useful precision. It
            replaces the study's stored values.
        root: The directory that contains `studies/`.

    Raises:
        InputError: The study does not exist, or was not measured on `target` at `frame_size`.
    """
    return build_recommendation(
        StudyStorage.find(root, name), target, limits, frame_size, None, min_recall
    )


def build_recommendation(
    study: StudyStorage,
    target: TargetSettings | None = None,
    limits: Limits | None = None,
    frame_size: FrameSize | None = None,
    fps: float | None = None,
    min_recall: Mapping[str, float] | None = None,
) -> Recommendation:
    """Like `recommend`, for an open `study`. `fps` sets the results' `power_at_fps_w`."""
    info = find_measured_target(study, target)
    frame = find_measured_frame(study, info, frame_size)
    results = load_results(study, info, fps, limits, frame)
    limits = resolve_limits(study, info, limits)
    references = load_baseline_results(study, results, info, fps, frame)
    if not study.plan.policy.recommends:
        note = f"Single trials vary by seed. Compare the rows by the tables in {study.directory}."
        return Recommendation([], references, limits, [note])
    finished = [result for result in results if result.point]
    caveats = _describe_measurement_caveats(study, finished)
    front = select_effective_front([result for result in finished if has_learned(result)])
    if not front:
        notes = [_explain_no_pick(study, finished, limits), *caveats]
        return Recommendation([], references, limits, notes)

    assessments = {
        (a.trial, a.deployment): a.assessment for a in study.read_assessments() if a.split == "val"
    }
    check_min_recall(
        min_recall := study.min_recall if min_recall is None else min_recall, study.plan.classes
    )
    shortfalls = {
        r.model: _find_shortfall(assessments.get((r.trial or 0, r.deployment)), min_recall)
        for r in front
    }
    if all(shortfalls.values()):
        note = (
            f"No model reaches --min-recall. For {front[-1].model}: {shortfalls[front[-1].model]}"
        )
        return Recommendation([], references, limits, [note, *caveats])
    if excluded_count := sum(map(bool, shortfalls.values())):
        caveats.insert(
            0, f"--min-recall rules out {pluralize(excluded_count, 'model')} on the front."
        )
    front = [result for result in front if not shortfalls[result.model]]

    def build_pick(title: str, result: Result, others: list[Result]) -> Pick:
        pick = _build_pick(
            study, title, result, [r for r in others if not r.is_user_baseline], front, min_recall
        )
        if assessment := assessments.get((result.trial or 0, result.deployment)):
            pick.reasons.extend(_describe_thresholds(assessment, min_recall))
            unconstrained_classes = (c for c in assessment.classes if c.name not in min_recall)
            if warning := describe_missed_classes(unconstrained_classes):
                pick.reasons.insert(1, warning)
        return pick

    scores = compute_selection_scores(study, front)
    points = [(r.effective_mj or 0, score) for r, score in zip(front, scores, strict=True)]
    mask = compute_pareto_mask(points)
    options = list(compress(front, mask))
    best, knee = options[-1], options[find_knee(list(compress(points, mask)))]
    title = (
        "Most accurate" if best.score_kind == "accuracy" else "Highest agreement with the teacher"
    )
    picks = [build_pick(f"{title} within {limits}" if limits else title, best, references)]
    if (highest := front[-1]) is not best:
        picks[0].reasons.append(
            f"{highest.model} scores {highest.map50_95:.3f}, but the same weights at adjacent "
            "sizes or in fp32 suggest that this lead is noise."
        )
    if knee is not best:
        title = "Best trade-off, at the knee of the Pareto front"
        picks.append(build_pick(title, knee, [best, *references]))
    for baseline in (reference for reference in references if reference.is_user_baseline):
        result, sentence = match_baseline(study, baseline, front, scores, assessments)
        if result and all(pick.result is not result for pick in picks):
            picks.append(build_pick(f"Cheapest to match {baseline.model}", result, [best]))
        next(p for p in picks if p.result is (result or best)).reasons.insert(1, sentence)
    bias = "Validation scores also chose these models, so they are biased upward."
    if best.test_map50_95 is not None:
        bias += " Test scores were not used for model selection."
    if best.score_kind == "agreement":
        bias += (
            " The validation images are model-labelled, so scores are agreement with the teacher."
        )
    elif best.teacher:
        bias += " Training included model-labelled images, and scoring only your own labels."
    notes = [bias, f"Energy on {info.device} is {describe_meter(info.energy_source)}.", *caveats]
    return Recommendation(picks, references, limits, notes)


def _find_shortfall(assessment: Assessment | None, min_recall: Mapping[str, float]) -> str | None:
    if min_recall and not (assessment and assessment.confusion):
        return "It has no recall by class yet. Run the study again with --min-recall."
    return assessment and find_shortfall(assessment, min_recall)


def _describe_thresholds(assessment: Assessment, min_recall: Mapping[str, float]) -> list[str]:
    classes = (accuracy for accuracy in assessment.classes if accuracy.name in min_recall)
    points = {c.name: select_operating_point(c, min_recall[c.name]) for c in classes}
    return [
        f"From a score of {p.min_score:.2f}, {name} has recall {p.recall:.2f} "
        f"and precision {p.precision:.2f}."
        for name, p in points.items()
        if p
    ]


def _explain_no_pick(study: StudyStorage, finished: list[Result], limits: Limits) -> str:
    if not finished:
        return "No trial has finished yet. Run the study again with a larger --time."
    if study.plan.precision == Precision.INT8 and all(r.dtype != Precision.INT8 for r in finished):
        return "No INT8 variant has been built yet. Run the study again with a larger --time."
    if all(result.within_limits is False for result in finished):
        deployable = [r for r in finished if study.plan.precision in (None, r.dtype)] or finished
        return describe_closest(limits, min(deployable, key=limits.compute_violation))
    if learned := [result for result in finished if has_learned(result)]:
        closest = min(learned, key=limits.compute_violation)
        return (
            f"No model is recommended: those within {limits} detect almost nothing, and the limits "
            f"exclude every model that learned. The closest, {closest.model}, has "
            f"{limits.format_costs(closest)} and mAP50-95 {closest.map50_95:.3f}. Raise the limit."
        )
    from ..storage.study_metadata import read_study_metadata  # slow to import

    metadata = read_study_metadata(study)
    image_count = metadata and metadata.data.splits["train"].images
    best = max(finished, key=lambda result: result.map50_95 or 0)
    diagnosis = diagnose_low_accuracy(best, image_count, study.plan.data.paths)
    return f"No model is recommended. {diagnosis} Other settings need a study with another --name."


def _describe_measurement_caveats(study: StudyStorage, finished: list[Result]) -> list[str]:
    command = f"`{format_command(['lpsearch', 'measure', study.name])}` with the same target flags"
    caveats = []
    if missing_count := sum(result.frame_mj is None for result in finished):
        caveat = "Costs and limits cover the network alone, without resizing and NMS."
        if missing_count < len(finished):
            caveat = f"Frame costs are missing for {pluralize(missing_count, 'model')}."
        caveats.append(
            f"{caveat} If the target has OpenCV and runs no CUDA graph, {command} "
            "adds the frame costs."
        )
    if disturbed_count := sum(bool(result.disturbed) for result in finished):
        caveats.append(
            f"Other load disturbed the measurements of {pluralize(disturbed_count, 'model')}, "
            f"which may change this result. Run {command} when the device is idle."
        )
    return caveats


def format_train_command(study: StudyStorage, result: Result, epochs: int | None = None) -> str:
    """Return the command that retrains `result` of `study` with the same dataset and seed.

    `epochs`, if given, replaces the length of its schedule.
    """
    data = study.plan.data
    arguments = ["lpsearch", "train", f"{study.name}/{result.trial}"]
    arguments += [argument for path in data.paths for argument in ("--data", path)]
    arguments += ["--images", data.images] if data.images else []
    arguments += ["--classes", ",".join(data.classes)] if data.classes else []
    if (lineage := study.plan.lineage).init:
        arguments += ["--init", lineage.init]
    arguments += ["--epochs", str(epochs)] if epochs else []
    arguments += ["--seed", str(result.seed)] if result.seed else []
    arguments += ["--out", f"trial-{result.trial}-longer" if epochs else f"trial-{result.trial}"]
    return _format_with_config(study, arguments)


def format_export_command(
    study: StudyStorage, result: Result, min_recall: Mapping[str, float] | None = None
) -> str:
    """Return the command that exports `result` of `study`, with `min_recall` if that is another."""
    arguments = [
        "lpsearch",
        "export",
        result.model,
        "--out",
        f"model-{result.trial}-{result.deployment.slug}",
    ]
    if min_recall is not None and min_recall != study.min_recall:
        values = [f"{name}={recall:g}" for name, recall in min_recall.items()] or ["none"]
        arguments += [f"--min-recall={value}" for value in values]
    return _format_with_config(study, arguments)


def _format_with_config(study: StudyStorage, command: list[str]) -> str:
    return format_command(command + (["--config", study.plan.config] if study.plan.config else []))


def _build_pick(
    study: StudyStorage,
    title: str,
    result: Result,
    others: list[Result],
    front: list[Result],
    min_recall: Mapping[str, float],
) -> Pick:
    reasons = [_summarize_result(result)]
    reasons += [_compare_results(result, r) for r in others if r.model != result.model]
    if tied := [r for r in front[: front.index(result)] if result.is_tied_with(r)]:
        names = [f"{r.model} (recall {r.recall:.2f})" for r in tied]
        listing = (
            " and ".join(names) if len(tied) <= 2 else f"{len(tied)} models, down to {names[0]}"
        )
        reasons.append(
            f"It ties with {listing}, which would cost less. Its own recall is {result.recall:.2f}."
        )
    epochs = LONGER_SCHEDULE_FACTOR * study.count_lineage_epochs(result.trial or 0)
    longer = format_train_command(study, result, epochs)
    export = format_export_command(study, result, min_recall)
    return Pick(
        title,
        result,
        reasons,
        export,
        longer if result.still_rising and not result.teacher else None,
    )


def _summarize_result(result: Result) -> str:
    def format_score(score: float | None, interval: tuple[float, float] | None) -> str:
        bounds = " ({:.3f} to {:.3f})".format(*interval) if interval else ""
        return f"{score:.3f}{bounds}"

    scores = f"{format_score(result.map50_95, result.map50_95_interval)} on validation"
    if result.test_map50_95 is not None:
        scores += (
            f" and {format_score(result.test_map50_95, result.test_map50_95_interval)} on test"
        )
    costs = f"{result.effective_mj:.3g} mJ and {result.effective_ms:.3g} ms"
    model = describe_candidate(result) + (", INT8" if result.dtype == Precision.INT8 else "")
    return f"{model}: mAP50-95 {scores}, at {costs} {describe_scope(result)}."


def _compare_results(result: Result, other: Result) -> str:
    key = "frame_mj" if result.frame_mj and other.frame_mj else "energy_mj"
    energy = describe_ratio(getattr(result, key) / getattr(other, key))
    sentence = f"It uses {energy} the energy of {other.row or other.model}"
    if other.point is None or result.map50_95 is None:
        return f"{sentence}, which was measured but not trained."
    gap = 100 * (result.map50_95 - other.point[1])
    if result.is_tied_with(other):
        recalls = f"recall {result.recall:.2f} against {other.recall:.2f}"
        return (
            f"{sentence}, and ties with it in {result.score_kind} ({gap:+.1f} points, {recalls})."
        )
    return f"{sentence}, and {'gains' if gap > 0 else 'loses'} {abs(gap):.1f} points."


def has_learned(result: Result) -> bool:
    """Return whether the validation score of `result` is high enough to recommend the model."""
    return (result.map50_95 or 0) >= MIN_USABLE_MAP50_95


def diagnose_low_accuracy(
    result: Result, train_image_count: int | None, data_paths: Sequence[str]
) -> str:
    """Return the likely cause of the low score of `result`, with the remedy.

    `train_image_count` is the size of the training split of `data_paths`, or None if unknown.
    """
    from ...pipelines.training.schedule import get_recommended_epochs  # defers importing NumPy

    epochs, config = result.epochs or 0, result.config or {}
    summary = (
        f"{result.model} scores mAP50-95 {result.map50_95:.3f} after {pluralize(epochs, 'epoch')}, "
        "so it detects almost nothing."
    )
    if train_image_count and epochs < (required := get_recommended_epochs(train_image_count)):
        return (
            f"{summary} The likely cause is too few training steps: with "
            f"{pluralize(train_image_count, 'training image')}, use --epochs {required} or more."
        )
    return (
        f"{summary} The likely cause is wrong labels, or objects that are too small at "
        f"--image-size {config.get('image_size')}. Check both with "
        f"`{format_command(['lpsearch', 'data', *data_paths])}`."
    )
