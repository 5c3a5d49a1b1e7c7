"""The confusion matrix of an assessment, as a table."""

from collections import Counter

from ...pipelines.evaluation.results import Assessment
from .table import Cell, Table, build_table

MAX_CLASS_COUNT = 12
BACKGROUND = "(background)"


def build_confusion_table(assessment: Assessment) -> Table:
    """Return a row for each labeled class and a column for each predicted one.

    Of many classes, only the `MAX_CLASS_COUNT` with the most errors are shown.
    """
    counts = {(cell.actual, cell.predicted): cell.count for cell in assessment.confusion}
    error_counts = Counter[int]()
    for (actual, predicted), count in counts.items():
        for label in {actual, predicted} - {None}:
            error_counts[label or 0] += count * (actual != predicted)
    labels = sorted(label for label, _ in error_counts.most_common(MAX_CLASS_COUNT))
    names = {label: assessment.classes[label].name for label in labels} | {None: BACKGROUND}
    rows = [
        {"Labeled / predicted": Cell(name, is_text=True)}
        | {
            heading: Cell(
                "" if actual is predicted is None else f"{counts.get((actual, predicted), 0):,}"
            )
            for predicted, heading in names.items()
        }
        for actual, name in names.items()
    ]
    notes = [f"Misses are in the column {BACKGROUND}, and false positives in its row."]
    if len(error_counts) > len(labels):
        notes.append(f"Only the {len(labels)} classes with the most errors are shown.")
    return build_table(rows, notes, caption="Confusion matrix at IoU 0.5")
