from itertools import combinations

from matplotlib.text import Text
from msgspec.structs import replace

from lpsearch.search.analysis.results import load_results, select_nondominated
from lpsearch.search.reporting.formatting import format_short_name
from lpsearch.search.reporting.front_image import draw_chart, get_chart_path, update_chart
from lpsearch.search.reporting.pareto_layout import ParetoLayout, Series

from ...support.study_factory import TARGET, StudyFactory


def test_dominated_trial_triggers_redraw_only_with_every_point(tmp_path):
    def redraw(every_point):
        update_chart(factory.storage, load_results(factory.storage), every_point)
        return get_chart_path(factory.storage).read_bytes()

    factory = StudyFactory(tmp_path)
    factory.add_scored_trial(1.0, 0.4)
    first = redraw(every_point=False)
    factory.add_scored_trial(2.0, 0.3)
    assert redraw(every_point=False) == first
    assert redraw(every_point=True) != first


def test_chart_draws_front_and_names_energy_source(tmp_path):
    factory = StudyFactory(tmp_path)
    for energy, accuracy in (1.0, 0.2), (3.0, 0.1), (9.0, 0.4):
        factory.add_scored_trial(energy, accuracy)
    factory.add_scored_trial(2.0, 0.9, epochs=2)
    figure = draw_chart(factory.storage, load_results(factory.storage))
    (axes,) = figure.axes
    assert axes.get_xscale() == "log"
    assert axes.lines[0].get_xydata().tolist()[:2] == [[1.0, 0.2], [9.0, 0.4]]
    assert sum(len(points.get_offsets()) for points in axes.collections[:2]) == 3
    text = " ".join(text.get_text() for text in figure.texts)
    assert all(word in text for word in ("synthetic", "not a measurement", TARGET.device))


def test_name_with_invalid_mathtext_is_drawn(tmp_path):
    factory = StudyFactory(
        tmp_path, target=replace(TARGET, device=r"$\nosuch{$", energy_source="rapl")
    )
    factory.add_scored_trial(1.0, 0.0, factory.add_trial(row=r"$\frac$"))
    update_chart(factory.storage, load_results(factory.storage), every_point=True)
    assert get_chart_path(factory.storage).read_bytes().startswith(b"\x89PNG")


def test_dense_front_has_one_curve_per_trial_and_names_every_member_without_overlap(tmp_path):
    factory = StudyFactory(tmp_path)
    factory.add_dense_front()
    figure = draw_chart(factory.storage, load_results(factory.storage))
    (axes,) = figure.axes
    labels = ["Trial 0", "Trial 1", "Trial 3, from 1", "Trial 4, from 2", "Other trials"]
    assert [(line.get_label(), len(line.get_xdata())) for line in axes.lines[:-1]] == [
        (label, 15) for label in labels
    ]
    front = select_nondominated(load_results(factory.storage))
    assert len(front) > 20
    assert {(text.get_text(), text.xy) for text in axes.texts} == {
        (format_short_name(result), result.point) for result in front
    }
    figure.draw_without_rendering()
    boxes = [Text.get_window_extent(text) for text in axes.texts]  # without the leader lines
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    assert all(figure.bbox.containsx(box.x0) and axes.bbox.containsy(box.y1) for box in boxes)
    assert "5 trials (2 from inherited weights)" in figure.texts[1].get_text()


def test_curve_has_only_the_required_precision(tmp_path):
    factory = StudyFactory(tmp_path, precision="int8")
    trial = factory.add_size_curve(factory.add_trial(), 4.0, 0.4, [32, 64])
    factory.add_measurement(trial, 9.0, "int8", precise=True)  # more than in fp32
    factory.add_scored_trial(2.0, 0.5)  # not yet quantized
    layout = ParetoLayout(load_results(factory.storage), "energy_mj", factory.storage.plan)
    assert [r.deployment.suffix for r in layout.curves[0]] == [":32px:int8", ":64px:int8", ":int8"]
    assert layout.group_by_series().keys() == {Series.FRONT, Series.OTHER_PRECISION}
