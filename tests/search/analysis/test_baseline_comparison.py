"""The sentence that compares the front with a baseline."""

from types import SimpleNamespace

import pytest

from lpsearch.search import Result
from lpsearch.search.analysis.baseline_comparison import match_baseline


@pytest.mark.parametrize(
    ("test_scores", "expected_ending"),
    [
        ((None, None), "0.470 against 0.460."),
        ((0.42, 0.47), "0.470 against 0.460 on validation, and 0.420 against 0.470 on test."),
    ],
)
def test_match_is_selected_on_validation_and_reported_on_test(test_scores, expected_ending):
    record = SimpleNamespace(name="own.onnx", scored_classes=["a"])
    study = SimpleNamespace(read_baselines=lambda: [record], plan=SimpleNamespace(classes=["a"]))
    baseline = Result(model=record.name, map50_95=0.46, energy_mj=10, test_map50_95=test_scores[1])
    front = [
        Result(model="s/0", map50_95=0.45, energy_mj=1, test_map50_95=0.6),
        Result(model="s/1", map50_95=0.47, energy_mj=2, test_map50_95=test_scores[0]),
    ]
    match = match_baseline(study, baseline, front, [0.45, 0.47], {})
    assert match.result == front[1]
    assert "at 20% of its energy" in match.sentence
    assert match.sentence.endswith(expected_ending)
