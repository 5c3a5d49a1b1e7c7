"""The breakdown of a finished study's wall time, from its log. It must have had one worker.

python benchmarks/study_time.py STUDY_DIRECTORY --name NAME
"""

import argparse
import re
from collections import Counter
from datetime import datetime
from itertools import pairwise
from pathlib import Path

import figures

from lpsearch.search.engine.study_log import LOG_FILE

RECORD_PATTERN = re.compile(r"^(\S+ \S+) [A-Z]+ \S+: (.*)", re.MULTILINE)
MEASUREMENT_PATTERN = re.compile(r"Measured \d+ workloads in (\S+) s")
# By the pattern of the message that starts each. Any other message continues the current one.
ACTIVITIES = {
    "Starting TrainTask": "training, with scoring",
    "Starting ProfileTask": "exporting candidates and timing their steps",
    "Starting VariantTask": "exporting, quantizing and scoring variants",
    "Scoring": "scoring the front",
    "Decoding": "planning",
    "Received ScoreResult|Restarting worker|Plan of|Measuring": "other",
}


def compute_activity_seconds(log: str) -> Counter[str]:
    seconds, activity = Counter(), "other"
    for (start, message), (end, next_message) in pairwise(RECORD_PATTERN.findall(log)):
        activity = next((a for key, a in ACTIVITIES.items() if re.match(key, message)), activity)
        duration = datetime.fromisoformat(end) - datetime.fromisoformat(start)
        seconds[activity] += duration.total_seconds()
        if match := MEASUREMENT_PATTERN.match(next_message):
            seconds.update({"measuring": float(match[1])})
            seconds.subtract({activity: float(match[1])})
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument("--name", required=True)
    arguments = parser.parse_args()
    seconds = compute_activity_seconds((arguments.study / LOG_FILE).read_text())
    shares = {activity: round(s / seconds.total(), 3) for activity, s in seconds.most_common()}
    figures.record("study_time", arguments.name, {"wall_s": round(seconds.total()), **shares})
