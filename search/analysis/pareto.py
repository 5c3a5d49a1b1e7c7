"""Pareto fronts for two objectives: minimize energy and maximize accuracy."""

import math
from collections.abc import Sequence

Point = tuple[float, float]  # energy and accuracy


def compute_pareto_mask(points: Sequence[Point], energy_margin: float = 0.0) -> list[bool]:
    """Return for each of `points` whether it is nondominated.

    Args:
        points: (energy, accuracy) pairs in any order.
        energy_margin: Also accept a point that would be nondominated with this fraction less
            energy.
    """
    order = sorted(range(len(points)), key=lambda index: (points[index][0], -points[index][1]))
    mask = [False] * len(points)
    best, cursor = (math.inf, -math.inf), 0
    for rank, index in enumerate(order):
        energy, accuracy = points[index]
        while cursor < rank and points[order[cursor]][0] <= energy * (1 - energy_margin):
            best = max(best, points[order[cursor]], key=lambda point: point[1])
            cursor += 1
        mask[index] = accuracy > best[1] or best == points[index]
    return mask


def compute_hypervolume(points: Sequence[Point], max_energy: float) -> float:
    """Return the hypervolume (Zitzler & Thiele, 1999) of `points` in log energy and accuracy.

    The reference point is (`max_energy`, 0).
    """
    volume, best = 0.0, 0.0
    for energy, accuracy in sorted(points):
        if accuracy > best and energy < max_energy:
            volume += (accuracy - best) * math.log(max_energy / energy)
            best = accuracy
    return volume


def find_knee(front: Sequence[Point]) -> int:
    """Return the index of the knee of `front`, which must be in ascending order of energy.

    The knee is the point highest above the chord between the endpoints, in log energy, as in
    Kneedle (Satopaa et al., 2011). If no point is above the chord, it is the last point.
    """
    (min_energy, worst), (max_energy, best) = front[0], front[-1]
    slope = (best - worst) / math.log(max_energy / min_energy) if max_energy > min_energy else 0.0
    heights = [score - worst - slope * math.log(energy / min_energy) for energy, score in front]
    heights[0] = heights[-1] = 0.0
    return max(reversed(range(len(front))), key=heights.__getitem__)
