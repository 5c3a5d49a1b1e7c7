"""The report as Chromium renders it."""

import os
import shutil
from contextlib import contextmanager

import pytest
from msgspec.structs import replace
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from lpsearch.pipelines import DataChoice
from lpsearch.search import Limits, front, recommend, write_report
from lpsearch.search.analysis.baselines import get_baseline_candidates
from lpsearch.search.storage.schema import MeasurementKey, MeasurementRecord
from lpsearch.search.storage.study_metadata import read_study_metadata, record_study_metadata

from ...support.study_factory import TARGET, StudyFactory

TIMEOUT_MS = 120_000
MARKUP_NAME = '</script><img src=//x onerror=alert(1)><a href="x">&amp;%{x}$a$</a>'
LONG_NAME = "a_class_with_a_very_long_name" * 4
FILE_NAME = "<b onclick='x'>&lt;.png" if os.name == "posix" else "&lt;.png"
GET_SERIES_SCRIPT = (
    "chart => Object.fromEntries(chart.data.filter(t => t.name).map(t => [t.name, t.x]))"
)


@pytest.fixture(scope="module")
def browser(chromium_path):
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path)


@contextmanager
def open_page(browser, path):
    """Fails if the page makes a request, logs a message or opens a dialog."""
    with browser.new_context(offline=True, viewport={"width": 1200, "height": 900}) as context:
        page, events = context.new_page(), []
        page.set_default_timeout(TIMEOUT_MS)
        for event in "console", "pageerror", "dialog":
            page.on(event, lambda event: events.append(event))
        page.on("request", lambda request: request.url == path.as_uri() or events.append(request))
        page.goto(path.as_uri())
        page.wait_for_selector(".model .main-svg")
        yield page
        assert events == []


def hover_over(page, mark):
    mark.scroll_into_view_if_needed()
    box = mark.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


def fits_phone_width(page):
    page.set_viewport_size({"width": 375, "height": 700})
    for chart in page.locator(".chart:visible").all():
        width = str(chart.evaluate("chart => Math.round(chart.getBoundingClientRect().width)"))
        expect(chart.locator("svg").first).to_have_attribute("width", width)
    return page.evaluate("document.documentElement.scrollWidth") <= 375


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """The report of a study whose dataset has been deleted."""
    root = tmp_path_factory.mktemp("report")
    data = root / "data"
    for shade, name in enumerate([f"train/{FILE_NAME}", "train/b.png", f"val/{FILE_NAME}"]):
        image, labels = data / "images" / name, (data / "labels" / name).with_suffix(".txt")
        for file in image, labels:
            file.parent.mkdir(parents=True, exist_ok=True)
        Image.effect_noise((80, 60), 40 + shade).save(image)
        labels.write_text("0 0.5 0.5 0.4 0.4\n1 0.2 0.2 0.2 0.2\n")
    (data / "classes.txt").write_text("a\nb\n")

    factory = StudyFactory(
        root, "café 1.5+a", replace(TARGET, device=MARKUP_NAME), classes=(MARKUP_NAME, LONG_NAME)
    )
    study = factory.storage
    record_study_metadata(study, DataChoice(str(data)).load(), "2 at a time on cpu")
    shutil.rmtree(data)
    factory.add_scored_trial(1.0, 0.20)
    factory.add_scored_trial(2.0, 0.35)
    best = factory.add_scored_trial(
        4.0, 0.36, factory.add_trial_with_choices(backbone="shuffle", attention="cbam")
    )
    factory.add_scored_trial(3.0, 0.25, factory.add_trial(row=MARKUP_NAME))
    factory.add_scored_trial(16.0, 0.50)
    factory.add_scored_trial(0.5, 0.90, epochs=1)
    factory.add_failed_trial(MARKUP_NAME)
    factory.add_assessment(best, 0.36, images=read_study_metadata(study).sample_images)
    factory.add_assessment(best, 0.33, "test")
    yolov5s = MeasurementKey(
        study.plan.get_graph_spec(get_baseline_candidates(study.plan)["yolov5s"])
    )
    study.add_measurement(MeasurementRecord(yolov5s, study.read_measurements()[4].measurement))
    factory.add_measurement(
        0, 70.0, target=replace(TARGET, name="ssh://pi", energy_source="power-log")
    )
    study.limits = Limits(energy_mj=10)
    return write_report(root=root)


@pytest.fixture(scope="module")
def page(browser, report):
    with open_page(browser, report) as page:
        yield page


def test_recommendation_is_the_first_section_and_has_caveats(page):
    assert "synthetic" in page.inner_text("header")
    text = page.locator("section").first.inner_text()
    for part in (
        "Most accurate within 10 mJ",
        "lpsearch export 'café 1.5+a/2'",
        "25% of the energy of yolov5s",
        "ties with café 1.5+a/1",
        "0.330",
        "Validation scores also chose",
        "not a measurement",
    ):
        assert part in text


def test_chart_shows_only_finished_trials_and_switches_x_axis(page):
    chart = page.locator("#front .chart:visible")
    series = chart.evaluate(GET_SERIES_SCRIPT)
    assert series.pop("Limit: 10.0 mJ")[0] == 10
    assert set(series.pop("Baseline, not trained")) == {16}
    assert series == {"Pareto front": [1, 2, 4], "Baseline": [3], "Over a limit": [16]}
    expect(chart.locator(".xtitle")).to_contain_text("Estimated energy")

    page.click("label:text('Latency')")
    expect(chart.locator(".xtitle")).to_contain_text("Latency")
    assert chart.evaluate(GET_SERIES_SCRIPT)["Pareto front"] == pytest.approx(
        [1 / 3.5, 2 / 3.5, 4 / 3.5]
    )
    page.click("label:text('Energy')")


def test_tooltip_shows_trial_configuration(page):
    hover_over(page, page.locator("#front .chart:visible .point").last)
    for part in "Trial 2", "backbone: shuffle", "attention: cbam", "4.00 mJ (estimate)":
        expect(page.locator("#front .hovertext")).to_contain_text(part)


def test_names_are_escaped_in_page_and_charts(page):
    assert page.locator("main :is(img, a, [onclick])").count() == 0
    assert page.inner_text("h1") == "café 1.5+a"
    assert page.locator(".aps td").first.inner_text() == MARKUP_NAME
    assert page.locator(".samples text").first.text_content() == f"{MARKUP_NAME} 0.80"
    assert page.inner_text(".samples figcaption").startswith(FILE_NAME)
    assert MARKUP_NAME in page.locator("#front .annotation-text").all_text_contents()

    hover_over(page, page.locator("#front .chart:visible .point").nth(1))
    expect(page.locator("#front .hovertext")).to_contain_text(MARKUP_NAME)
    chart = page.locator(".model[open] .chart").last
    chart.evaluate("chart => Plotly.Fx.hover(chart, [{curveNumber: 0, pointNumber: 10}])")
    expect(chart.locator(".hovertext")).to_contain_text(MARKUP_NAME)


def test_page_has_model_details_other_targets_and_metadata(page):
    member = page.locator(".model[open]").inner_text()
    assert "3 false positives, on 2 of 10 empty images" in member
    assert "lpsearch train 'café 1.5+a/2'" in member
    assert page.locator(".model").count() == 3
    assert "measured by power-log" in page.inner_text("#front summary")
    setup = page.inner_text("#metadata")
    assert "val: 1 image, 2 boxes" in setup and "torch" in setup and "2 at a time" in setup


def test_page_has_no_horizontal_overflow_at_phone_width(page):
    page.locator("details").evaluate_all("all => all.forEach(one => one.open = true)")
    assert fits_phone_width(page)


def test_dense_front_has_one_curve_and_one_card_per_trial(browser, tmp_path):
    factory = StudyFactory(tmp_path)
    factory.add_dense_front()
    members, picks = front(root=tmp_path), recommend(root=tmp_path).picks
    for result in members:
        size = result.deployment.input_size
        factory.add_assessment(result.trial, result.map50_95, "val", result.dtype, input_size=size)

    with open_page(browser, write_report(root=tmp_path)) as page:
        assert "5 trials, 5 fully trained, 2 of them from inherited" in page.inner_text("header")
        chart = page.locator("#front .chart:visible")
        series = chart.evaluate(GET_SERIES_SCRIPT)
        assert [len(series[f"Trial {trial}"]) for trial in (0, 1, 3, 4)] == [15] * 4
        assert len(series["Pareto front"]) == page.locator(".members tbody tr").count() > 40
        labels = {f"made-up/{t}" for t in chart.locator(".annotation-text").all_text_contents()}
        assert len(labels) <= 8 and picks[0].result.model in labels
        hover_over(page, chart.locator(".point").last)
        for part in "made-up/4:192px:int8", "192 px, INT8", "from the weights of made-up/2":
            expect(chart.locator(".hovertext")).to_contain_text(part)

        assert "2 epochs on the backbone of trial 1, 6 in total" in page.inner_text(".trials")
        assert "8 epochs continuing trial 2, 12 in total" in page.inner_text(".trials")
        assert (
            page.locator(".model").count() == page.locator("h4:text('Training loss')").count() == 4
        )
        headings = {text.split()[0] for text in page.locator(".variant").all_text_contents()}
        assert {pick.result.model for pick in picks} <= headings and len(headings) <= 5
        assert "exclude 2 trials with inherited weights" in page.inner_text("#effects")
        assert fits_phone_width(page)


def test_ablation_page_ranks_rows_by_mean_and_shows_tables_and_figures(browser, tmp_path):
    factory = StudyFactory(tmp_path, kind="ablation")
    for seed, (low_variance, high_variance) in enumerate(
        [(0.40, 0.45), (0.41, 0.33), (0.42, 0.36)]
    ):
        factory.add_scored_trial(8.0, low_variance, factory.add_trial_with_choices("steady", seed))
        factory.add_scored_trial(
            2.0,
            high_variance,
            factory.add_trial_with_choices(MARKUP_NAME, seed, backbone="shuffle"),
        )
    Image.new("RGB", (900, 300)).save(factory.storage.directory / "figure6.png")

    with open_page(browser, write_report(root=tmp_path)) as page:
        assert page.locator(".pick h3").all_inner_texts() == ["steady", MARKUP_NAME]
        assert "+3.0 points, which is within noise" in page.inner_text(".pick.first")
        assert page.locator("#front .chart:visible").evaluate(GET_SERIES_SCRIPT) == {
            "Pareto front": [8, 2]
        }
        assert MARKUP_NAME in page.locator("#tables td").all_inner_texts()
        assert page.locator("img").evaluate("image => image.naturalWidth") == 900
        assert fits_phone_width(page)
