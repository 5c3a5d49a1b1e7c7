"""`lpsearch train`: train one model outside a study."""

from pathlib import Path

import click

from ... import search
from ...pipelines.utils.formatting import format_command
from ...search.analysis.recommendation import has_learned
from ...search.config.settings import StudySettings
from .. import options
from ..output import print_json, print_message, print_tables
from ..progress import show_progress
from ..study_options import add_settings_options
from ..tables import build_training_table

TRAINING_FIELDS = (
    "data",
    "init",
    "unlabeled",
    "teacher",
    "model_options",
    "epochs",
    "image_size",
    "seed",
    "from_scratch",
    "device",
)


@click.command("train", epilog="Example: lpsearch train plain --data photos/ --out my-model")
@click.argument("model", required=False)
@options.out(required=True, help="The directory for the model. A checkpoint there is resumed.")
@add_settings_options(*TRAINING_FIELDS, "target", "frame_size", "config")
@options.as_json
def train_model(model: str | None, out: Path, settings: StudySettings, as_json: bool) -> None:
    """Train one candidate: a preset such as plain or yolov5s, or a trial's choices.

    With --init, MODEL defaults to the choices of that model.
    """
    with show_progress(settings.data) as observer:
        result = search.train_model(model, out, settings, observer)
    if as_json:
        print_json(result)
        return
    print_tables(build_training_table(result))
    if has_learned(result):
        from ...search.train import find_better_trial

        better = model and find_better_trial(model, out, settings.root)
        name = better.model if better else result.model
        command = format_command(["lpsearch", "export", name, "--out", "exported"])
        print_message(f"\nNext: {command}")
