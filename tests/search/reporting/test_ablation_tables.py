"""An ablation's statistics, tables, files and figures, from synthetic records."""

import csv
import io
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt  # comes with rich
from msgspec.structs import replace
from PIL import Image
from scipy import stats

from lpsearch.blocks import PAPER_ROWS
from lpsearch.pipelines import load_dataset, load_sample_images
from lpsearch.pipelines.energy import CUDA_GRAPH, TargetInfo
from lpsearch.pipelines.utils.formatting import format_csv
from lpsearch.search.ablation.metadata import AblationMetadata, write_ablation_metadata
from lpsearch.search.ablation.rows import read_rows
from lpsearch.search.analysis.intervals import estimate_paired_difference, estimate_paired_ratio
from lpsearch.search.reporting.ablation_figures import draw_figures, draw_inference_ratios
from lpsearch.search.reporting.ablation_summary import compute_mean_results
from lpsearch.search.reporting.ablation_tables import build_ablation_tables
from lpsearch.search.reporting.figure_files import list_saved_figures
from lpsearch.search.reporting.table_formats import format_markdown, write_tables
from lpsearch.search.storage.schema import FailureRecord, MeasurementRecord

from ...support.study_factory import TARGET, StudyFactory

SPECIAL_NAMES = ["=1+1", r"[a]|$\bad$ & 5% #_{~^", "*<b>x</b>--", "_猫"]
# The variance between seeds far exceeds that between rows, so only a paired test separates them.
SCORES = {
    "yolov5s": (0.400, 0.450, 0.500),
    "shuffle": (0.380, 0.431, 0.479),
    "shuffle-se": (0.385, 0.428, 0.480),
}


def create_paper_ablation(root, target=TARGET, seeds=3):
    factory = StudyFactory(root, target=target, kind="ablation")
    for seed in range(seeds):
        for energy, (row, scores) in zip((10, 4, 5), SCORES.items(), strict=True):
            choices = PAPER_ROWS[row].config | {"epochs": 4, "image_size": 96}
            trial = factory.add_trial_with_choices(row, seed, **choices)
            factory.add_scored_trial(energy, scores[seed], trial)
    return factory


def add_end_to_end_measurements(study, energies_mj):
    network = study.read_measurements()[0].measurement
    for trial, energy_mj in zip(study.read_trials(), energies_mj, strict=True):
        reading = replace(network.reading, energy_mj=energy_mj, latency_ms=energy_mj / 4)
        key = study.get_measurement_key(trial, end_to_end=True)
        study.add_measurement(MeasurementRecord(key, replace(network, reading=reading)))


def get_table(study, name):
    return next(table for table in build_ablation_tables(study) if table.name == name)


def get_column(table, heading):
    return [row[table.headings.index(heading)] for row in table.rows]


@pytest.fixture
def special_ablation(tmp_path):
    """An ablation whose names and error contain CSV, Markdown and LaTeX syntax."""
    factory = StudyFactory(tmp_path, "my_study 1+1", classes=SPECIAL_NAMES * 2, kind="ablation")
    for seed in range(2):
        for index, row in enumerate(SPECIAL_NAMES):
            trial = factory.add_trial_with_choices(row, seed, width=1 + index)
            factory.add_scored_trial(2, 0.3 - seed * index / 50, trial)
    factory.storage.add_failure(
        FailureRecord(factory.add_trial_with_choices("never", 0), "two\n\nlines \x1b[0m 100%", True)
    )
    write_ablation_metadata(
        factory.storage, AblationMetadata(False, dict.fromkeys(SPECIAL_NAMES[1:], SPECIAL_NAMES[0]))
    )
    return factory


@given(st.lists(st.tuples(st.integers(1, 999), st.integers(1, 999)), min_size=2, max_size=8))
def test_paired_estimates_match_scipy_and_ratios_are_reciprocal(pairs):
    values, other = (dict(enumerate(side)) for side in zip(*pairs, strict=True))
    difference = estimate_paired_difference(values | {"unpaired": 5}, other)
    assert difference.sample_count == len(pairs)
    if len({a - b for a, b in pairs}) > 1:
        test = stats.ttest_rel(list(values.values()), list(other.values()))
        assert difference.interval == pytest.approx(tuple(test.confidence_interval()), abs=1e-6)
        assert difference.differs_from(0) == (test.pvalue < 0.05)
    ratio, inverse = estimate_paired_ratio(values, other), estimate_paired_ratio(other, values)
    assert ratio.interval[0] * inverse.interval[1] == pytest.approx(1)


def test_test_scores_have_means_and_paired_differences(tmp_path):
    factory = create_paper_ablation(tmp_path)
    study = factory.storage
    assert "test" not in " ".join(map(format_markdown, build_ablation_tables(study))).lower()
    for trial in study.read_trials()[:-1]:
        factory.add_assessment(trial.number, SCORES[trial.row][trial.seed] / 2, "test")

    accuracy, differences = get_table(study, "table2"), get_table(study, "differences")
    assert get_column(accuracy, "Test mAP50-95")[0] == "22.5 ± 6.2"
    assert get_column(accuracy, "Test mAP50")[0] == "36.0 ± 9.9"
    assert get_column(differences, "Test mAP50-95")[0] == "-1.00 ± 0.12"
    assert get_column(differences, "Test mAP50")[0] == "-1.60 ± 0.20"
    assert differences.values[0]["test_map50_95_verdict"] == "beyond noise"
    assert "shuffle-se has test scores for 2 of 3 seeds." in accuracy.notes
    baseline = compute_mean_results(read_rows(study))[0]
    assert baseline.test_map50_95 == pytest.approx(0.225)
    assert baseline.test_map50_95_interval == pytest.approx((0.163, 0.287), abs=1e-3)


def test_differences_are_paired_and_noise_is_marked(tmp_path):
    study = create_paper_ablation(tmp_path).storage
    assert get_column(get_table(study, "table2"), "mAP50-95")[0] == "45.0 ± 12.4"
    differences = get_table(study, "differences")
    assert [row[:2] for row in differences.rows] == [
        ["shuffle", "yolov5s"],
        ["shuffle-se", "yolov5s"],
        ["shuffle-se", "shuffle"],
    ]
    assert get_column(differences, "mAP50-95")[::2] == ["-2.00 ± 0.25", "+0.10 ± 0.99 (noise)"]
    assert get_column(differences, "Paper 50-95") == ["-10.07", "-4.62", "+5.45"]


def test_significance_is_unknown_with_one_seed_or_a_failed_trial(tmp_path):
    factory = create_paper_ablation(tmp_path, seeds=1)
    factory.storage.add_failure(
        FailureRecord(factory.add_trial_with_choices("shuffle-cbam", 0), "The loss is NaN", True)
    )
    differences = get_table(factory.storage, "differences")
    assert get_column(differences, "mAP50-95")[:3] == ["-2.00 (?)", "-1.50 (?)", "-"]
    assert {row["map50_verdict"] for row in differences.values} == {"can't tell"}
    assert any("shuffle-cbam failed with seed 0" in note for note in differences.notes)
    assert get_table(factory.storage, "table2").values[-1]["map50"] is None


def test_inference_ratio_is_end_to_end_and_network_energy_has_no_seed_interval(tmp_path):
    study = create_paper_ablation(tmp_path).storage
    add_end_to_end_measurements(study, [20, 14, 15, 22, 15, 16, 21, 15, 17])
    inference = get_table(study, "inference")
    assert get_column(inference, "Energy ratio")[:2] == ["100%", "70% (66-74)"]
    assert get_column(inference, "Network ratio") == ["100%", "40%", "50%"]
    assert read_rows(study)[1].estimate_mean("energy_mj") == (4, 1, None)


def test_estimated_energy_is_labeled_and_has_no_power(tmp_path):
    study = create_paper_ablation(tmp_path).storage
    inference = get_table(study, "inference")
    assert set(get_column(inference, "Source")) == {"estimate"} and "W" not in inference.headings
    _, power, energy = draw_inference_ratios(study, read_rows(study)).axes
    assert not power.patches and energy.patches and energy.get_title() == "Energy (estimate)"


def test_cuda_graph_target_notes_that_only_the_network_was_measured(tmp_path):
    study = create_paper_ablation(
        tmp_path, TargetInfo("cuda", "GPU", CUDA_GRAPH, 1, "nvml")
    ).storage
    inference = get_table(study, "inference")
    assert get_column(inference, "W") == ["3.5"] * 3 and "Energy ratio" not in inference.headings
    assert any("Only the network was measured" in note for note in inference.notes)


def test_training_costs_from_different_meters_are_not_paired(tmp_path):
    study = create_paper_ablation(tmp_path).storage
    last = study.read_scores()[-1]
    study.add_score(replace(last, training=replace(last.training, energy_source="estimate")))
    baseline, _, row = read_rows(study)
    assert row.estimate_ratio(baseline, "train_energy_j").sample_count == 2
    assert get_column(get_table(study, "training"), "Source") == [
        "rapl",
        "rapl",
        "estimate and rapl",
    ]


def test_change_confounded_by_pretraining_is_flagged(tmp_path):
    factory = StudyFactory(tmp_path, kind="ablation")
    rows = {"base": ("resnet18", True), "swap": ("plain", True), "scratch": ("resnet18", False)}
    for row, (backbone, pretrained) in rows.items():
        trial = factory.add_trial_with_choices(row, backbone=backbone, pretrained=pretrained)
        factory.add_scored_trial(1, 0.3, trial)
    write_ablation_metadata(
        factory.storage, AblationMetadata(False, {"swap": "base", "scratch": "base"})
    )
    differences = get_table(factory.storage, "differences")
    assert get_column(differences, "Confounder") == ["pretraining", "-"]
    assert sum("also changes whether" in note for note in differences.notes) == 1
    assert not any("Paper" in heading for heading in differences.headings)


@given(st.lists(st.text(st.sampled_from('=+-@ \t\r\n",a1'), min_size=1), min_size=1))
def test_csv_keeps_numbers_and_escapes_formulas(texts):
    headings, cells = csv.reader(io.StringIO(format_csv(texts, [[-1.5, None, *texts]]), newline=""))
    assert cells == ["-1.5", "", *headings]
    assert [text.removeprefix("'") for text in headings] == texts
    assert not any(text.strip().startswith(tuple("=+-@")) for text in headings)


def test_row_names_are_escaped_in_csv_and_markdown(special_ablation):
    study = special_ablation.storage
    write_tables(build_ablation_tables(study), study.directory)
    with (study.directory / "differences.csv").open(encoding="utf-8") as file:
        first = next(csv.DictReader(file))
    assert (first["row"], first["minus"]) == (SPECIAL_NAMES[1], "'=1+1")
    assert float(first["map50_95"]) == pytest.approx(-0.01)

    tokens = MarkdownIt().enable("table").parse(format_markdown(get_table(study, "table2")))
    cells = [[(c.type, c.content) for c in token.children or ()] for token in tokens]
    assert all([("text", name)] in cells for name in SPECIAL_NAMES)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(special_ablation):
    study = special_ablation.storage
    write_tables(build_ablation_tables(study), study.directory)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "tables.tex"]
    process = subprocess.run(command, cwd=study.directory, capture_output=True, timeout=120)
    assert process.returncode == 0 and b"Overfull" not in process.stdout, process.stdout[-1500:]


@pytest.mark.filterwarnings("error")
def test_figures_render_names_with_special_characters(special_ablation, tiny_data):
    dataset = load_dataset(tiny_data)
    special_ablation.add_assessment(0, 0.3, images=load_sample_images(dataset, "val"))
    special_ablation.add_assessment(1, 0.3, images=load_sample_images(dataset, "val"))
    draw_figures(special_ablation.storage, dataset)
    paths = list(list_saved_figures(special_ablation.storage))
    assert [path.name for path in paths] == [f"figure{number}.png" for number in (4, 5, 6, 7)]
    assert all(Image.open(path).entropy() > 1 for path in paths)


def test_ablate_command_imports_no_torch_scipy_or_matplotlib():
    program = (
        "import sys, lpsearch.cli.commands.ablate;"
        "print([name for name in ('torch', 'scipy', 'matplotlib') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-P", "-c", program], text=True).strip() == "[]"
