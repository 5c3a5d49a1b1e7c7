"""An ablation's tables: the paper's Tables 1 and 2, paired differences, and costs."""

from collections.abc import Sequence

from ...blocks.config import Candidate
from ...pipelines.utils.formatting import pluralize
from ..ablation import notes, paper
from ..ablation.rows import (
    AblationRow,
    describe_choices,
    diff_choices,
    format_choice,
    is_confounded_by_pretraining,
    read_rows,
)
from ..storage.study_storage import StudyStorage
from .table import NOISE_MARK, Cell, Row, Table, build_table

FP16_MB_PER_PARAM = 2e-6
BLOCK_HEADINGS = "Backbone", "SPPF", "Attention", "Neck", "Loss"  # of paper.BLOCKS


def build_ablation_tables(study: StudyStorage) -> list[Table]:
    """Build the tables of `study` from its current records, so also while it runs.

    Returns:
        `table1`, `table2`, `differences` (given two or more rows), `training` and `inference`.
        Nothing if `study` has no ablation rows.
    """
    if not (rows := read_rows(study)):
        return []
    tables = [_build_model_table(study, rows), _build_accuracy_table(study, rows)]
    if len(rows) > 1:
        tables.append(_build_difference_table(rows))
    return [*tables, _build_training_table(study, rows), _build_inference_table(study, rows)]


def _build_model_table(study: StudyStorage, rows: Sequence[AblationRow]) -> Table:
    size = paper.IMAGE_SIZE

    def build_row(row: AblationRow) -> Row:
        cells = {"Row": Cell.from_text("row", row.name)}
        if _has_paper_rows(rows):
            for heading, key in zip(BLOCK_HEADINGS, paper.BLOCKS, strict=True):
                cells[heading] = Cell.from_text(key, format_choice(row.config[key]))
        else:
            change = row.parent and describe_choices(diff_choices(row.parent.config, row.config))
            cells["From"] = Cell.from_text("from", row.parent and row.parent.name)
            cells["Change"] = Cell.from_text("change", change or None)
        trial, count = row.trials[0], row.complexity
        return cells | {
            "Params": Cell.from_number("params", trial.params, ","),
            f"Params at {size}": Cell.from_number(f"params_{size}", count and count.params, ","),
            "Paper params": Cell.from_number("paper_params", row.paper.params, ","),
            "GFLOPs": Cell.from_number("gflops", trial.gflops, ".3f"),
            f"GFLOPs at {size}": Cell.from_number(f"gflops_{size}", count and count.gflops, ".2f"),
            "Paper GFLOPs": Cell.from_number("paper_gflops", row.paper.gflops, ".1f"),
        }

    overrides = describe_choices(diff_choices(Candidate().config, rows[0].config))
    footnotes = [
        f"Params and GFLOPs are as trained, with {pluralize(len(study.plan.classes), 'class')}. "
        f"Those at {size} are for {size}x{size} px and the paper's {paper.NUM_CLASSES} classes.",
        f"{rows[0].name} has {overrides}, and otherwise the default choices.",
    ]
    if _has_paper_rows(rows):
        footnotes.append("The paper's counts for its shuffle rows correspond to 3 classes.")
    caption = f"The rows of {study.name} and their size"
    return build_table(map(build_row, rows), footnotes, "table1", caption)


def _build_accuracy_table(study: StudyStorage, rows: Sequence[AblationRow]) -> Table:
    def build_row(row: AblationRow) -> Row:
        precision, recall, params = (
            row.estimate_mean("precision"),
            row.estimate_mean("recall"),
            row.trials[0].params,
        )
        return {
            "Row": Cell.from_text("row", row.name),
            "Seeds": Cell.from_number("seeds", len(row.finished), "d"),
            "P": Cell.from_number("precision", precision and precision.value, ".1f", 100),
            "R": Cell.from_number("recall", recall and recall.value, ".1f", 100),
            "mAP50": _build_mean_cell(row, "map50", ".1f", 100),
            "Paper mAP50": Cell.from_number("paper_map50", row.paper.map50, ".2f", 100),
            "mAP50-95": _build_mean_cell(row, "map50_95", ".1f", 100),
            "Paper 50-95": Cell.from_number("paper_map50_95", row.paper.map50_95, ".2f", 100),
            "Test mAP50": _build_mean_cell(row, "test_map50", ".1f", 100),
            "Test mAP50-95": _build_mean_cell(row, "test_map50_95", ".1f", 100),
            "Network ms": Cell.from_number("latency_ms", row.trials[0].latency_ms, ".2f"),
            "End-to-end ms": _build_mean_cell(row, "end_to_end_ms", ".1f"),
            "Paper ms": Cell.from_number("paper_ms", row.paper.end_to_end_ms, ".1f"),
            "File MB": Cell.from_number("file_mb", params and params * FP16_MB_PER_PARAM, ".1f"),
            "Paper MB": Cell.from_number("paper_file_mb", row.paper.file_mb, ".1f"),
        }

    footnotes = [
        *notes.describe_accuracy(rows),
        *notes.describe_convergence(rows),
        *notes.describe_scope(study, rows),
        "P and R are at the best F1. File MB is the size of the parameters at fp16.",
    ]
    if _has_paper_rows(rows):
        footnotes.append("The paper's figures are from its own dataset and hardware.")
    if study.plan.synthetic:
        footnotes.append("The dataset is synthetic, so these results do not apply to real images.")
    has_test_scores = any(row.get_values("test_map50_95") for row in rows)
    splits = "validation and test splits" if has_test_scores else "validation split"
    caption = f"Accuracy on the {splits} in percent, latency and file size"
    return build_table(map(build_row, rows), footnotes, "table2", caption)


def _build_difference_table(rows: Sequence[AblationRow]) -> Table:
    def build_row(row: AblationRow, other: AblationRow) -> Row:
        def build_cell(key: str) -> Cell:
            return Cell.from_difference(key, row.estimate_difference(other, key))

        def build_paper_cell(key: str) -> Cell:
            score, other_score = getattr(row.paper, key), getattr(other.paper, key)
            difference = score and other_score and round(score - other_score, 4)
            return Cell.from_number(f"paper_{key}", difference, "+.2f", 100)

        paired = row.estimate_difference(other, "map50")
        is_confounded = is_confounded_by_pretraining(other.config, row.config)
        return {
            "Row": Cell.from_text("row", row.name),
            "Minus": Cell.from_text("minus", other.name),
            "Confounder": Cell.from_text("caution", "pretraining" if is_confounded else None),
            "Seeds": Cell.from_number("seeds", paired.sample_count if paired else 0, "d"),
            "mAP50": build_cell("map50"),
            "Paper mAP50": build_paper_cell("map50"),
            "mAP50-95": build_cell("map50_95"),
            "Paper 50-95": build_paper_cell("map50_95"),
            "Test mAP50": build_cell("test_map50"),
            "Test mAP50-95": build_cell("test_map50_95"),
        }

    baseline, *others = rows
    cells = [build_row(row, baseline) for row in others]
    cells += [build_row(r, r.parent) for r in others if r.parent and r.parent is not baseline]
    footnotes = [
        f"{NOISE_MARK}: the interval includes 0, so the difference is not significant, though one "
        "may exist. Intervals cover the seeds, not the sampling of images, and are not corrected "
        "for multiple comparisons: one in twenty misses by chance.",
        *notes.describe_accuracy(rows),
    ]
    caption = "Differences in points, paired by seed, from the baseline and from the parent row"
    return build_table(cells, footnotes, "differences", caption)


def _build_training_table(study: StudyStorage, rows: Sequence[AblationRow]) -> Table:
    def build_row(row: AblationRow) -> Row:
        sources = sorted({trial.train_energy_source or "" for trial in row.finished})
        return {
            "Row": Cell.from_text("row", row.name),
            "Source": Cell.from_text("train_energy_source", " and ".join(sources) or None),
            "Seconds": _build_mean_cell(row, "train_seconds", ",.1f"),
            "Time ratio": _build_ratio_cell(row, rows[0], "train_seconds"),
            "W": _build_mean_cell(row, "train_w", ",.0f"),
            "Power ratio": _build_ratio_cell(row, rows[0], "train_w"),
            "J": _build_mean_cell(row, "train_energy_j", ",.0f"),
            "Energy ratio": _build_ratio_cell(row, rows[0], "train_energy_j"),
            "Paper ratio": Cell.from_number("paper_share", row.paper.train_energy_ratio, ".0%"),
        }

    caption = f"Training cost per trial without evaluation, and its ratio to that of {rows[0].name}"
    footnotes = [*notes.describe_training_cost(study, rows), *notes.describe_seeds(rows)]
    return build_table(map(build_row, rows), footnotes, "training", caption)


def _build_inference_table(study: StudyStorage, rows: Sequence[AblationRow]) -> Table:
    def build_row(row: AblationRow) -> Row:
        trial, ratio = row.trials[0], row.estimate_ratio(rows[0], "energy_mj")
        power = row.estimate_mean("end_to_end_w") or row.estimate_mean("network_w")
        return {
            "Row": Cell.from_text("row", row.name),
            "Source": Cell.from_text("energy_source", trial.energy_source),
            "Time ratio": _build_ratio_cell(row, rows[0], "end_to_end_ms"),
            "W": Cell.from_number("power_w", power and power.value, ",.1f"),
            "End-to-end mJ": _build_mean_cell(row, "end_to_end_mj", ",.1f"),
            "Energy ratio": _build_ratio_cell(row, rows[0], "end_to_end_mj"),
            "Paper ratio": Cell.from_number("paper_share", row.paper.inference_energy_ratio, ".0%"),
            "Network mJ": Cell.from_number("energy_mj", trial.energy_mj, ",.2f"),
            "Network ratio": Cell.from_number("energy_mj_share", ratio and ratio.value, ".0%"),
        }

    caption = f"Inference cost per image, and its ratio to that of {rows[0].name}"
    footnotes = [*notes.describe_inference_energy(study, rows), *notes.describe_scope(study, rows)]
    if any(row.get_values("end_to_end_mj") for row in rows):
        footnotes += notes.describe_seeds(rows)
    return build_table(map(build_row, rows), footnotes, "inference", caption)


def _build_mean_cell(row: AblationRow, key: str, spec: str, scale: float = 1) -> Cell:
    return Cell.from_mean(key, row.estimate_mean(key), spec, scale)


def _build_ratio_cell(row: AblationRow, baseline: AblationRow, key: str) -> Cell:
    return Cell.from_ratio(f"{key}_share", row.estimate_ratio(baseline, key))


def _has_paper_rows(rows: Sequence[AblationRow]) -> bool:
    return rows[0].paper.params is not None
