"""The review list that `label` writes. It also identifies that command's output."""

from pathlib import Path

REVIEW_FILE = "review.csv"
REVIEW_HEADINGS = "image", "priority", "model_labelled_boxes", "source"
MODEL_LABELED_NOTE = (
    "These labels were model-labelled by `lpsearch label`. Unless a person has reviewed them, "
    "scores on them are agreement with that model, not accuracy."
)


def is_label_output(directory: Path) -> bool:
    """Return whether `label` wrote `directory`."""
    if not (path := directory / REVIEW_FILE).is_file():
        return False
    with path.open("rb") as file:
        return REVIEW_HEADINGS[2].encode() in file.readline(1024)
