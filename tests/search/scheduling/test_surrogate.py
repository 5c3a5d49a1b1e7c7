"""The surrogate model and the acquisition functions, on synthetic scores."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpsearch.blocks import Candidate, apply_overrides
from lpsearch.search.analysis.pareto import compute_hypervolume
from lpsearch.search.config.search_space import SearchSpace
from lpsearch.search.scheduling.acquisition import compute_ehvi, compute_promising_mask
from lpsearch.search.scheduling.config import DEFAULT_CONFIG
from lpsearch.search.scheduling.surrogate import Posterior, SurrogateModel
from lpsearch.search.scheduling.trial_state import CostEstimate, ScheduledTrial

SPACE = SearchSpace(
    {
        "backbone": ("plain", "resnet18"),
        "pretrained": (True,),
        "head": ("anchor", "free"),
        "image_size": (64, 128, 192),
        "epochs": (9,),
    }
)
POINTS = st.tuples(st.floats(0.1, 100), st.floats(0, 1))


def make_trial(backbone="plain", head="free", size=128, energy=1.0, scores=None):
    choices = dict(zip(SPACE.axes, (backbone, True, head, size, 9), strict=True))
    cost = energy and CostEstimate(energy, epoch_seconds=2 * energy)
    candidate = apply_overrides(Candidate(), choices)
    return ScheduledTrial(candidate, choices, cost=cost, scores=scores or {})


def predict_scores(observed, queries):
    return SurrogateModel(SPACE, observed).predict(queries).get_scores()


def make_posterior(energy, score, std=0.0):
    offset = DEFAULT_CONFIG.score_offset
    return Posterior(*np.array([[energy, 1, 1, math.log(score + offset), std]]).T, offset)


def test_high_score_raises_prediction_for_candidates_that_share_its_choice():
    observed = [make_trial(head="anchor", scores={9: 0.2}), make_trial(scores={9: 0.3})]
    queries = [make_trial("resnet18", head) for head in ("anchor", "free")]
    anchor, free = predict_scores(observed, queries)
    assert 0.2 < anchor < 0.8 * free


def test_faster_convergence_of_pretrained_weights_is_discounted():
    from_scratch, pretrained = {1: 0.02, 3: 0.1, 9: 0.3}, {1: 0.15, 3: 0.22, 9: 0.3}
    observed = [make_trial(size=size, scores=from_scratch) for size in (64, 128)]
    observed += [make_trial("resnet18", size=size, scores=pretrained) for size in (64, 128)]
    paused = [
        make_trial(size=192, scores={1: 0.02}),
        make_trial("resnet18", size=192, scores={1: 0.15}),
    ]
    assert predict_scores(observed + paused, paused) == pytest.approx([0.3, 0.3], abs=0.03)


def test_each_rung_reduces_posterior_std():
    complete, stds = make_trial(size=64, scores={1: 0.05, 3: 0.1, 9: 0.2}), []
    for scores in {}, {1: 0.05}, {1: 0.05, 3: 0.1}:
        query = make_trial(head="anchor", scores=scores)
        stds += [*SurrogateModel(SPACE, [complete, query]).predict([query]).std]
    assert all(after < before for before, after in itertools.pairwise(stds))


def test_measured_cost_is_returned_exactly_and_predicts_unprofiled_trials():
    observed = [make_trial(size=64, energy=1), make_trial(size=192, energy=9)]
    unprofiled = [make_trial(head="anchor", size=size, energy=None) for size in (64, 192)]
    posterior = SurrogateModel(SPACE, observed).predict(observed + unprofiled)
    assert posterior.energy_mj[:2] == pytest.approx([1, 9])
    assert posterior.remaining_seconds[:2] == pytest.approx([18, 162])
    assert posterior.energy_mj[3] > 4 * posterior.energy_mj[2]


@given(POINTS, st.lists(POINTS, max_size=8))
def test_ehvi_without_uncertainty_equals_hypervolume_improvement(point, others):
    reference = DEFAULT_CONFIG.reference_energy_factor * max([point, *others])[0]
    before, after = (compute_hypervolume(p, reference) for p in (others, [point, *others]))
    assert compute_ehvi(make_posterior(*point), others) == pytest.approx([after - before], abs=1e-9)


@pytest.mark.parametrize(
    ("energy", "std", "expected"), [(0.5, 0, True), (1.03, 0, True), (2, 0, False), (2, 0.2, True)]
)
def test_trial_within_margins_of_front_is_promising(energy, std, expected):
    posterior = make_posterior(energy, 0.25, std)
    assert compute_promising_mask(posterior, [(1, 0.3)]).tolist() == [expected]
