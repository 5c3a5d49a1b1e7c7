"""`lpsearch study`: run or resume a search."""

import click

from ... import search
from ...search.analysis.recommendation import build_recommendation
from ...search.config.settings import StudySettings
from ...search.storage.study_storage import StudyStorage
from .. import options
from ..progress import show_progress
from ..study_options import OPTIONS_BY_FIELD, add_settings_options
from .front import print_front, print_recommendation, print_report_path


@click.command("study", epilog="Example: lpsearch study --data photos/ --time 1h")
@add_settings_options(*OPTIONS_BY_FIELD)
@options.as_json
def run_study(settings: StudySettings, as_json: bool) -> None:
    """Search for the most accuracy per joule. Run the same command to resume."""
    with show_progress(settings.data) as observer:
        results = search.run_study(settings, observer)
    study = StudyStorage.find(settings.root, observer.study_name)
    recommendation = build_recommendation(study)
    print_front(study, results, recommendation, as_json)
    print_recommendation(recommendation)
    print_report_path(study)
