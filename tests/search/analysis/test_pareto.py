import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpsearch.search.analysis.pareto import compute_hypervolume, compute_pareto_mask, find_knee

points = st.lists(st.tuples(st.integers(1, 12), st.integers(0, 6)), max_size=20)


@given(points)
def test_pareto_mask_selects_nondominated_points(points):
    dominated = [any(q[0] <= p[0] and q[1] >= p[1] and q != p for q in points) for p in points]
    assert compute_pareto_mask(points) == [not value for value in dominated]


def test_energy_margin_includes_points_near_the_front():
    assert compute_pareto_mask([(10, 0.5), (10.5, 0.4), (12, 0.4)], 0.1) == [True, True, False]


@given(points)
def test_hypervolume_is_the_area_under_the_front(points):
    best = [max((a for e, a in points if e <= energy), default=0) for energy in range(1, 10)]
    area = sum(height * math.log((e + 1) / e) for e, height in enumerate(best, 1))
    assert compute_hypervolume(points, 10) == pytest.approx(area)


def test_knee_is_the_point_highest_above_the_chord():
    assert find_knee([(1, 0.1), (2, 0.35), (4, 0.38), (16, 0.4)]) == 1
    assert find_knee([(1, 0.1), (8, 0.11), (16, 0.4)]) == 2
    assert find_knee([(1, 0.1)]) == 0
