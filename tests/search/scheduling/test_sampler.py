"""What the sampler is told, and how that steers its draws."""

import math
import statistics
from unittest import mock

import pytest

from lpsearch.blocks import Candidate, apply_overrides
from lpsearch.search.config.search_space import SearchSpace
from lpsearch.search.scheduling.config import DEFAULT_CONFIG
from lpsearch.search.scheduling.sampler import CandidateSampler, ProposalQueue
from lpsearch.search.scheduling.surrogate import SurrogateModel
from lpsearch.search.scheduling.trial_state import CostEstimate, ScheduledTrial

SIZES = tuple(range(64, 1345, 32))
SPACE = SearchSpace({"image_size": SIZES, "epochs": (9,)})


def make_trial(size, scores, violation=0.0):
    choices, cost = {"image_size": size, "epochs": 9}, CostEstimate(1.0, 1.0, violation)
    return ScheduledTrial(apply_overrides(Candidate(), choices), choices, cost=cost, scores=scores)


def draw_median_size(sampler):
    return statistics.median(sampler.propose(())[1]["image_size"] for _ in range(9))


def test_revised_estimates_replace_earlier_ones():
    sampler, medians = CandidateSampler(SPACE, seed=0), []
    for best_size in SIZES[0], SIZES[-1]:
        for size in SIZES[::2]:
            sampler.tell({"image_size": size, "epochs": 9}, 1.0, 1 - abs(size - best_size) / 2000)
        medians.append(draw_median_size(sampler))
    assert medians[0] < SIZES[10] and medians[1] > SIZES[-10]


def test_draws_avoid_infeasible_region_despite_higher_scores():
    sampler = CandidateSampler(SPACE, seed=0)
    for size in SIZES[::2]:
        sampler.tell({"image_size": size, "epochs": 9}, 1.0, size / 2000, max(size / 500 - 1, 0))
    assert draw_median_size(sampler) <= 500


def test_sampler_is_told_final_score_or_current_prediction_with_violation():
    trials = [make_trial(64, {1: 0.05, 9: 0.3}), make_trial(96, {1: 0.06})]
    queue = ProposalQueue(SPACE, trials, 0, DEFAULT_CONFIG)
    queue.get_proposals(math.inf, 16, math.inf)
    trials[1:] = make_trial(96, {1: 0.06, 3: 0.25}), make_trial(128, {}, violation=0.5)
    with mock.patch.object(CandidateSampler, "tell") as tell:
        queue.get_proposals(math.inf, 16, math.inf)
    predictions = SurrogateModel(SPACE, trials).predict(trials[1:]).get_scores()
    scores, violations = zip(*(call.args[2:] for call in tell.call_args_list), strict=True)
    assert scores == pytest.approx([0.3, *predictions])
    assert violations == (0, 0, 0.5)
