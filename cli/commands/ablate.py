"""`lpsearch ablate`: train and compare fixed configurations."""

import click

from ... import search
from ...search.config.settings import StudySettings
from ...search.storage.study_storage import StudyStorage
from .. import options
from ..output import print_json, print_message, print_tables
from ..progress import show_progress
from ..study_options import OPTIONS_BY_FIELD, add_settings_options
from .front import print_report_path

SEARCH_FIELDS = "space", "trials", "limits", "min_recall", "precision"
MODEL_FIELDS = "init", "unlabeled", "teacher", "baselines", "model_options"
FIELDS = [field for field in OPTIONS_BY_FIELD if field not in (*SEARCH_FIELDS, *MODEL_FIELDS)]


@click.command("ablate", epilog="Example: lpsearch ablate --data photos/ --time 2h --seeds 5")
@click.option(
    "--seeds", type=options.POSITIVE_INT, default=3, help="Seeds per row, from --seed. Default: 3."
)
@click.option("--around", metavar="STUDY/12", help="Vary this trial's choices one at a time.")
@add_settings_options(*FIELDS)
@options.as_json
def run_ablation(settings: StudySettings, seeds: int, around: str | None, as_json: bool) -> None:
    """Train and compare the paper's six rows, or your own, over several seeds.

    Define your own with `ablation` in --config, or with --around. --time only sets the schedule.
    Run the same command to resume, or with a larger --seeds to add seeds.
    """
    with show_progress(settings.data) as observer:
        results = search.run_ablation(settings, observer, seeds=seeds, around=around)
    study = StudyStorage.find(settings.root, observer.study_name)
    if as_json:
        print_json(results)
    else:
        print_tables(*search.build_ablation_tables(study))
    finished = [result for result in results if result.point and result.seed == settings.seed]
    listing = ", ".join(f"{result.model} ({result.row})" for result in finished) or "none"
    print_message(f"\nThe first seed's models, for `export` or `eval`: {listing}.")
    print_message(f"Tables (.csv, .md, .tex) and figures (.png, .pdf) are in {study.directory}.")
    print_report_path(study)
