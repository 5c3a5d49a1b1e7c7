"""The entry point of an ablation, which connects the engine to its callbacks."""

from ..blocks.errors import InputError
from ..blocks.plugins import load_plugins
from ..pipelines.utils.formatting import pluralize
from .ablation import notes, runner
from .ablation.rows import read_rows
from .ablation.variants import inherit_trial_dataset, validate_variants
from .analysis.results import Result, load_results
from .config.settings import StudySettings
from .engine.callbacks import Observer
from .engine.context import open_study
from .engine.coordinator import Coordinator
from .engine.finalization import finalize_study
from .engine.study_log import LoggingObserver
from .reporting.ablation_figures import draw_figures
from .reporting.ablation_tables import build_ablation_tables
from .reporting.callback import ReportCallback
from .reporting.table_formats import write_tables
from .tracking.callback import MlflowCallback


def run_ablation(
    settings: StudySettings,
    observer: Observer | None = None,
    *,
    seeds: int = 3,
    around: str | None = None,
) -> list[Result]:
    """Train each row with each seed, and write tables and figures to the study's directory.

    An ablation with the same name is resumed, and extended if `seeds` has grown.

    Args:
        settings: `config.ablation` defines the rows, which default to the paper's six. `seconds`
            only determines the schedule: no trial is stopped for time.
        observer: Receives messages and progress.
        seeds: The number of seeds per row, counting up from `settings.seed`.
        around: A trial such as `STUDY/12`. The rows then vary its choices one at a time.

    Returns:
        One result per row and seed.

    Raises:
        InputError: `seeds` is below 1, the rows or settings are invalid, or they differ from those
            of the ablation to resume.
    """
    observer = LoggingObserver(observer or Observer())
    if seeds < 1:
        raise InputError(f"--seeds must be 1 or more, not {seeds}.")
    runtime = settings.target and settings.target.runtime not in (None, "onnxruntime")
    flags = {
        "--init": settings.init,
        "--unlabeled": settings.unlabeled,
        "--baseline": settings.baselines,
    }
    for flag in (flag for flag, value in (flags | {"--runtime": runtime}).items() if value):
        raise InputError(
            f"{flag} does not apply to an ablation, whose rows have only their recipes."
        )
    load_plugins(settings.config.plugins)
    variants = runner.resolve_variants(settings, around, observer)
    validate_variants(variants)
    settings = inherit_trial_dataset(around, settings) if around else settings
    changes = settings.config.ablation
    from_paper = not around and (changes is None or changes.baseline is None)

    spec = runner.build_ablation_spec(settings, variants, seeds)
    # In this order, so that MLflow receives the updated report.
    callbacks = [ReportCallback(observer), MlflowCallback(observer)]
    with open_study(settings, spec, observer, callbacks) as context:
        study = context.storage
        candidates = runner.build_candidates(study, variants)
        runner.record_metadata(context, variants, from_paper)
        runner.add_trials(study, candidates, seeds)
        counts = f"{pluralize(len(candidates), 'row')}, {pluralize(seeds, 'seed')}"
        observer.say(f"{counts}: {', '.join(candidates)}.")
        for note in notes.describe_pretraining(read_rows(study)):
            observer.say(note)
        Coordinator(context).run_trials()
        finalize_study(context)
        write_tables(build_ablation_tables(study), study.directory)
        draw_figures(study, context.dataset)
    return load_results(study)
