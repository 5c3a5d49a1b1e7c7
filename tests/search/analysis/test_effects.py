import math
import random

import pytest

from lpsearch.search.analysis.effects import EffectEstimator
from lpsearch.search.analysis.hyperparameter_effects import estimate_hyperparameter_effects

from ...support.study_factory import EPOCHS, StudyFactory


def generate_observations(rng, count):
    """Use so many keys that matched pairs are rare. The effect of `a` is 2, of `b` 0, of `c` 5."""
    keys = "abcdefghijklmn"
    choices = [{key: rng.random() < 0.5 for key in keys} for _ in range(count)]
    return [(c, 2 * c["a"] + 5 * c["c"] + rng.gauss(0, 1)) for c in choices]


def test_regression_intervals_have_nominal_coverage():
    rng = random.Random(0)
    estimators = [EffectEstimator(generate_observations(rng, 50)) for _ in range(200)]
    true_effects, null_effects = (
        [estimator.estimate_effect(key, False, True) for estimator in estimators] for key in "ab"
    )
    assert {effect.basis for effect in true_effects} == {"fit"}
    assert 0.92 < sum(e.interval[0] < 2 < e.interval[1] for e in true_effects) / 200 < 0.995
    assert sum(effect.is_significant for effect in true_effects) > 180
    assert sum(effect.is_significant for effect in null_effects) < 16


def test_effect_is_none_with_too_few_observations_or_confounded_keys():
    rng = random.Random(0)
    assert EffectEstimator(generate_observations(rng, 20)).estimate_effect("a", False, True) is None
    confounded = EffectEstimator(
        [(c | {"copy_of_a": c["a"]}, y) for c, y in generate_observations(rng, 60)]
    )
    assert confounded.estimate_effect("a", False, True) is None
    assert confounded.estimate_effect("c", False, True).value == pytest.approx(5, abs=1)


def test_accuracy_pairs_share_an_epoch_and_energy_pairs_include_untrained_trials(tmp_path):
    factory = StudyFactory(tmp_path, axes={"attention": ("none", "se"), "loss": ("ciou", "wiou")})
    for width, gain in (0.25, 0.02), (0.5, 0.03), (0.75, 0.04):
        factory.add_scored_trial(width, 0.3, factory.add_trial_with_choices(width=width))
        factory.add_scored_trial(
            1.5 * width, 0.3 + gain, factory.add_trial_with_choices(width=width, attention="se")
        )
    factory.add_scored_trial(1.0, 0.4, factory.add_trial_with_choices(width=1.0))
    factory.add_scored_trial(
        1.5, 0.01, factory.add_trial_with_choices(width=1.0, attention="se"), epochs=1
    )
    factory.add_scored_trial(1.0, 0.45, factory.add_trial_with_choices(width=1.0, loss="wiou"))
    factory.add_measurement(factory.add_trial_with_choices(width=1.5), 2.0)
    factory.add_measurement(factory.add_trial_with_choices(width=1.5, attention="se"), 3.0)
    factory.add_scored_trial(0.125, 0.29, trial=0, dtype="int8")

    attention, loss, int8 = estimate_hyperparameter_effects(factory.storage).effects
    final_effect = attention.accuracy[EPOCHS]
    assert (final_effect.value, final_effect.sample_count, final_effect.is_significant) == (
        pytest.approx(0.03),
        3,
        True,
    )
    assert attention.accuracy[1] is None
    assert (math.exp(attention.energy.value), attention.energy.sample_count) == (
        pytest.approx(1.5),
        5,
    )
    assert loss.accuracy[EPOCHS][:2] == (pytest.approx(0.05), None)
    assert not loss.alters_graph and not loss.is_significant
    assert math.exp(int8.energy.value) == pytest.approx(0.5)


def test_backbone_effect_lists_coupled_stride_change(tmp_path):
    factory = StudyFactory(tmp_path, axes={"backbone": ("csp", "shuffle"), "sppf": (False, True)})
    factory.add_scored_trial(4.0, 0.4, factory.add_trial_with_choices(backbone="csp"))
    factory.add_scored_trial(1.0, 0.3, factory.add_trial_with_choices(backbone="shuffle"))
    _, (change,), unestimated_keys = estimate_hyperparameter_effects(factory.storage)
    assert unestimated_keys == ["sppf"]
    assert change.coupled_changes == {"finest_stride": (8, 16)}
    assert math.exp(change.energy.value) == pytest.approx(0.25)
