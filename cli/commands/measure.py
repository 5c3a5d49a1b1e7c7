"""`lpsearch measure`: measure the size, latency and energy of models."""

from collections.abc import Sequence

import click
from msgspec.structs import asdict

from ... import search
from ...blocks.errors import InputError
from ...pipelines.energy import TargetSettings
from ...pipelines.evaluation.results import Accuracy
from ...search.analysis.recommendation import build_recommendation
from ...search.config.settings import StudySettings
from ...search.storage.study_storage import StudyStorage
from .. import options
from ..output import print_json, print_tables
from ..progress import show_progress
from ..study_options import add_settings_options
from ..tables import build_measurement_table, build_study_measurement_table
from .front import print_idle_power, print_promising_trials, print_recommendation


@click.command("measure", epilog="Example: lpsearch measure yolov5s shuffle-dw --image-size 320")
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option("--num-classes", type=options.POSITIVE_INT, help="For a preset. Default: 6.")
@options.fps
@options.battery_wh
@options.sleep_watts
@add_settings_options("image_size", "target", "frame_size", "baselines", "model_options", "config")
@options.as_json
def measure_models(
    models: Sequence[str],
    num_classes: int | None,
    fps: float | None,
    battery_wh: float | None,
    sleep_watts: float | None,
    settings: StudySettings,
    as_json: bool,
) -> None:
    """Measure the cost of presets, trials, trained models, any .onnx file, or a whole study."""
    study = min(set(models) & set(StudyStorage.list_names(settings.root)), default=None)
    if study and (len(models) > 1 or num_classes):
        raise InputError(f"{study} is a study. Measure it without other models or --num-classes.")
    power = {"fps": fps, "battery_wh": battery_wh, "sleep_watts": sleep_watts}
    with show_progress() as observer:
        if study:
            results = search.measure_study(study, settings, observer, **power)
        else:
            results = search.measure_models(
                models, settings, classes=num_classes, observer=observer, **power
            )
    if as_json:
        excluded = Accuracy.__struct_fields__
        print_json([{k: v for k, v in asdict(r).items() if k not in excluded} for r in results])
    elif study:
        storage = StudyStorage(settings.root, study)
        print_tables(build_study_measurement_table(storage, results, fps))
    else:
        print_tables(build_measurement_table(results, fps))
    print_idle_power(results, sleep_watts)
    if study:
        if any(result.is_user_baseline for result in results):
            storage = StudyStorage(settings.root, study)
            print_recommendation(
                build_recommendation(
                    storage, settings.target or TargetSettings(), None, settings.frame_size
                )
            )
        print_promising_trials(search.find_promising_trials(study, target=settings.target))
