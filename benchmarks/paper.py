"""Reproduces Qi and He's ablation, and judges each of its claims.

    python benchmarks/paper.py DATA --work DIR [--time 2h | --image-size N --epochs N] [--legs ...]

  counts    parameters and GFLOPs at 640 px, with no training
  rows      the six rows and a control with one stem, with three seeds
  adamw     the first and last rows again, at the same size and schedule, under AdamW
  gpu       the first and last rows from file to boxes, if they were measured as CUDA graphs
  verdicts  each claim, from the records that the others left

A leg that is stopped resumes when it is run again. --time is for `rows`; `adamw` comes on top.

The rule: a claim holds if our whole 95% interval meets it, does not hold if none of it does, and
otherwise we can't tell. A count has no interval, and needs none. A share meets its claim up to a
tenth above the paper's figure, and a gain down to a tenth below. One seed settles nothing. Neither
does an estimate of energy, nor a network measured without decoding and NMS.
"""

import argparse
import math
from functools import partial
from pathlib import Path
from typing import NamedTuple

import figures
from cuda_graph_detector import build_end_to_end_workload
from msgspec.structs import asdict, replace

from lpsearch import search
from lpsearch.blocks import PAPER_ROWS, apply_overrides
from lpsearch.cli.progress import show_progress
from lpsearch.pipelines import DataChoice, TargetSettings
from lpsearch.pipelines.energy import Model, open_target
from lpsearch.search.ablation.paper import PAPER_RESULTS
from lpsearch.search.ablation.rows import AblationRow, diff_choices, read_rows
from lpsearch.search.ablation.runner import count_paper_complexity
from lpsearch.search.analysis.intervals import MeanEstimate, estimate_paired_ratio
from lpsearch.search.reporting.ablation_tables import build_ablation_tables
from lpsearch.search.storage.study_storage import StudyStorage

FIRST, LAST, CONTROL = "yolov5s", "shuffle-dw-wiou", "one-stem"
ONE_STEM = {"backbone": "shuffle-one-stem"}
TOLERANCE = 0.1
TRAINING_ENERGY_RATIO, INFERENCE_ENERGY_RATIO = 0.34, 0.60
TIME_RATIO = PAPER_RESULTS[LAST].end_to_end_ms / PAPER_RESULTS[FIRST].end_to_end_ms
END_TO_END_IMAGE_COUNT = 32
HOLDS, FAILS, INCONCLUSIVE = "holds", "does not hold", "can't tell"


class Claim(NamedTuple):
    paper: float
    ours: MeanEstimate | None
    lower_bound: float = -math.inf
    upper_bound: float = math.inf
    obstacle: str | None = None  # why no figure of ours could settle it

    def judge(self) -> dict:
        obstacle = self.obstacle or (None if self.ours else "no finished trials")
        interval = self.ours and self.ours.interval
        if obstacle or not interval:
            verdict, reason = INCONCLUSIVE, obstacle or "one seed"
        elif self.lower_bound < interval[0] and interval[1] < self.upper_bound:
            verdict, reason = HOLDS, "the whole interval meets it"
        elif interval[1] <= self.lower_bound or self.upper_bound <= interval[0]:
            verdict, reason = FAILS, "none of the interval meets it"
        else:
            verdict, reason = INCONCLUSIVE, "the interval lies on both sides"
        needs = (
            f"above {self.lower_bound:.4g}"
            if self.lower_bound > -math.inf
            else f"below {self.upper_bound:.4g}"
        )
        figure = {"paper": round(self.paper, 4), "needs": needs, **format_estimate(self.ours)}
        return figure | {"verdict": verdict, "why": reason}


def format_estimate(mean: MeanEstimate | None) -> dict:
    interval = mean and mean.interval and [round(end, 4) for end in mean.interval]
    return {"ours": mean and round(mean.value, 4), "interval": interval}


def build_ratio_claim(
    paper: float, ours: MeanEstimate | None, obstacle: str | None = None
) -> Claim:
    return Claim(paper, ours, upper_bound=paper * (1 + TOLERANCE), obstacle=obstacle)


def build_gain_claim(
    rows: dict[str, AblationRow], name: str, other: str, key: str, lower_bound: float
) -> Claim:
    reported = getattr(PAPER_RESULTS[name], key) - getattr(PAPER_RESULTS[other], key)
    return Claim(reported, rows[name].estimate_difference(rows[other], key), lower_bound)


def run_count_leg() -> dict:
    candidates = PAPER_ROWS | {CONTROL: apply_overrides(PAPER_ROWS[LAST], ONE_STEM)}
    counts = {
        name: asdict(count_paper_complexity(c.architecture)) for name, c in candidates.items()
    }
    claims = {}
    for key, paper in {"params": 0.16, "gflops": 0.125}.items():
        ratio = counts[LAST][key] / counts[FIRST][key]
        claims[f"{key} share"] = build_ratio_claim(
            paper, MeanEstimate(ratio, 0, (ratio, ratio))
        ).judge()
    return {"counts": counts, "claims": claims}


def run_training_leg(leg: str, arguments: argparse.Namespace) -> dict:
    settings = search.StudySettings(
        data=DataChoice(str(arguments.data)),
        name=leg,
        root=arguments.work,
        device=arguments.device,
        target=arguments.target and TargetSettings(arguments.target, arguments.provider),
    )
    if leg == "rows":
        config = search.Config(ablation=search.Changes({CONTROL: {"from": LAST, **ONE_STEM}}))
        seconds = None if arguments.epochs else search.parse_duration(arguments.time)
        schedule = {"epochs": arguments.epochs, "image_size": arguments.image_size}
    else:
        change = diff_choices(PAPER_ROWS[FIRST].config, PAPER_ROWS[LAST].config)
        ablation = search.Changes({LAST: change}, baseline=FIRST)
        config, seconds = search.Config(set={"optimizer": "adamw"}, ablation=ablation), None
        schedule = get_schedule(StudyStorage.find(arguments.work, "rows"))
    with show_progress() as observer:
        settings = replace(settings, config=config, seconds=seconds, **schedule)
        search.run_ablation(settings, observer, seeds=arguments.seeds)
    study = StudyStorage.find(arguments.work, leg)
    tables = {t.name: {"rows": t.values, "notes": t.notes} for t in build_ablation_tables(study)}
    return {**get_schedule(study), "target": asdict(study.plan.target), **tables}


def get_schedule(study: StudyStorage) -> dict:
    return {"epochs": study.plan.space.epochs, "image_size": study.plan.space.image_sizes[-1]}


def run_gpu_leg(arguments: argparse.Namespace) -> dict:
    rows = {row.name: row for row in read_rows(StudyStorage.find(arguments.work, "rows"))}
    samples = DataChoice(str(arguments.data)).load().splits["val"]
    images = [sample.image for sample in samples[:: len(samples) // END_TO_END_IMAGE_COUNT]]
    trials = [(name, trial) for name in (FIRST, LAST) for trial in rows[name].finished]
    directories = (search.find_model(trial.model, arguments.work) for _, trial in trials)
    models = [Model(d, partial(build_end_to_end_workload, d, images)) for d in directories]
    with open_target(TargetSettings("cuda")) as target:
        readings = [*zip(trials, target.measure(models, precise=True), strict=True)]

    def get_values(row: str, key: str) -> dict[int, float]:
        return {t.seed: getattr(reading, key) for (name, t), reading in readings if name == row}

    result = {}
    for key, paper in {"energy_mj": INFERENCE_ENERGY_RATIO, "latency_ms": TIME_RATIO}.items():
        first, last = get_values(FIRST, key), get_values(LAST, key)
        claim = build_ratio_claim(paper, estimate_paired_ratio(last, first))
        result[key] = {FIRST: first, LAST: last} | claim.judge()
    return result


def build_cost_claims(rows: dict[str, AblationRow]) -> dict[str, Claim]:
    first, last = rows[FIRST], rows[LAST]
    trials = first.finished + last.finished
    estimated = "an estimate says nothing of power"
    training = estimated if any(t.train_energy_source == "estimate" for t in trials) else None
    timing = None if last.estimate_mean("end_to_end_ms") else "only the network was measured"
    inference = estimated if last.trials[0].energy_source == "estimate" else timing
    ratios = {
        "training energy share": (TRAINING_ENERGY_RATIO, "train_energy_j", training),
        "inference energy share": (INFERENCE_ENERGY_RATIO, "end_to_end_mj", inference),
        "inference time share": (TIME_RATIO, "end_to_end_ms", timing),
    }
    return {
        name: build_ratio_claim(paper, last.estimate_ratio(first, key), obstacle)
        for name, (paper, key, obstacle) in ratios.items()
    }


def build_accuracy_claims(rows: dict[str, AblationRow]) -> dict[str, Claim]:
    return {
        f"under 3 points of {key} lost": build_gain_claim(rows, LAST, FIRST, key, lower_bound=-0.03)
        for key in ("map50", "map50_95")
    }


def build_block_claims(rows: dict[str, AblationRow]) -> dict[str, Claim]:
    recovered = 0.07 * (1 - TOLERANCE)
    return {
        "SE helps": build_gain_claim(rows, "shuffle-se", "shuffle", "map50_95", lower_bound=0),
        "CBAM helps more": build_gain_claim(
            rows, "shuffle-cbam", "shuffle-se", "map50_95", lower_bound=0
        ),
        "Wise-IoU recovers 7 points": build_gain_claim(
            rows, LAST, "shuffle-dw", "map50_95", recovered
        ),
    }


def compare_rows(row: AblationRow, other: AblationRow) -> dict:
    costs = "gflops", "train_seconds", "train_energy_j", "end_to_end_ms", "end_to_end_mj"
    ratios = {f"{key} share": row.estimate_ratio(other, key) for key in (*costs, "energy_mj")}
    differences = {
        f"{key} difference": row.estimate_difference(other, key) for key in ("map50", "map50_95")
    }
    return {name: format_estimate(mean) for name, mean in (ratios | differences).items()}


def run_verdict_leg(work: Path) -> dict:
    def load_rows(name: str) -> dict[str, AblationRow]:
        return {row.name: row for row in read_rows(StudyStorage.find(work, name))}

    def judge(claims: dict[str, Claim]) -> dict:
        return {name: claim.judge() for name, claim in claims.items()}

    rows = load_rows("rows")
    verdicts = {
        "muon": judge(
            build_cost_claims(rows) | build_accuracy_claims(rows) | build_block_claims(rows)
        ),
        "last row against first": compare_rows(rows[LAST], rows[FIRST]),
        "lighter blocks alone": compare_rows(rows[CONTROL], rows[FIRST]),
        "coarser strides alone": compare_rows(rows[LAST], rows[CONTROL]),
    }
    if "adamw" in StudyStorage.list_names(work):
        verdicts["adamw"] = judge(build_accuracy_claims(load_rows("adamw")))
    return verdicts


if __name__ == "__main__":
    legs = ["counts", "rows", "adamw", "verdicts"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--time", default="2h")
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--target", help="where to measure; by default, where it trains")
    parser.add_argument("--provider", help="with --target cuda, `cuda` measures end to end")
    parser.add_argument("--legs", nargs="+", choices=[*legs, "gpu"], default=legs)
    arguments = parser.parse_args()
    for leg in arguments.legs:
        if leg == "counts":
            result = run_count_leg()
        elif leg == "gpu":
            result = run_gpu_leg(arguments)
        else:
            result = (
                run_verdict_leg(arguments.work)
                if leg == "verdicts"
                else run_training_leg(leg, arguments)
            )
        figures.record(f"paper-{arguments.data.name}-{arguments.device}", leg, result)
