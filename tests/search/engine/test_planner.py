"""The planner, on a device with simulated timings."""

import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from lpsearch.pipelines import load_dataset
from lpsearch.pipelines.training.schedule import get_max_epochs
from lpsearch.search.config.constraints import Budget
from lpsearch.search.config.search_space import PAPER, WIDE
from lpsearch.search.engine.planner import SIZE_FRACTIONS, plan_search


class OverheadBoundExecutor:
    """A device on which four times the pixels take far less than four times as long."""

    worker_count, device = 2, "cpu"

    def map(self, function, calls):
        seconds = [0.004 + 0.001 * (c.architecture.image_size / 64) ** 2 for c, *_ in calls]
        return [SimpleNamespace(exception=lambda: None, result=lambda s=s: s) for s in seconds]


def plan_space(data, seconds, space=WIDE, device="cpu"):
    budget, executor = Budget(seconds, None, time.monotonic()), OverheadBoundExecutor()
    executor.device = device
    return plan_search(space, load_dataset(data), budget, executor, SIZE_FRACTIONS)


@pytest.mark.parametrize(("seconds", "expected_size"), [(50, 64), (150, 128)])
def test_planner_selects_largest_image_size_within_budget(tiny_data, seconds, expected_size):
    space = plan_space(tiny_data, seconds)
    assert space.image_sizes[-1] == space.input_sizes[-1] == expected_size


@pytest.mark.parametrize(("sizes", "expected"), [((96,), []), ((64, 112), [64, 80, 96, 112])])
def test_variants_stay_within_the_requested_sizes(tiny_data, sizes, expected):
    space = plan_space(tiny_data, 600, replace(WIDE, axes=WIDE.axes | {"image_size": sizes}))
    assert (space.image_sizes, space.input_sizes) == (sizes, expected)


def test_paper_space_keeps_its_baselines_recipe(tiny_data):
    assert "min_image_size" not in plan_space(tiny_data, 600, PAPER).axes


def test_plan_grows_with_the_budget(tiny_data):
    spaces = [plan_space(tiny_data, 100 * 4**power) for power in range(5)]
    assert [space.epochs for space in spaces] == sorted(space.epochs for space in spaces)
    assert spaces[-1].epochs > get_max_epochs(192)
    assert "mosaic" not in spaces[0].axes and spaces[-1].axes["mosaic"] == (1.0,)
    assert set(spaces[-1].starts) > set(spaces[0].starts)


def test_ample_budget_overrides_no_requested_value(tiny_data):
    space = plan_space(tiny_data, 1e5, replace(WIDE, axes=WIDE.axes | {"mosaic": (0.0,)}))
    assert (space.axes["mosaic"], space.axes["zoom"]) == ((0.0,), (0.5,))
    assert plan_space(tiny_data, 1e5, replace(WIDE, axes=WIDE.axes | {"epochs": (7,)})).epochs == 7


@pytest.mark.slow
@pytest.mark.parametrize(("device", "expected_batch_size"), [("cpu", None), ("cuda:0", (64,))])
def test_night_buys_larger_images_more_rungs_and_larger_gpu_batches(
    shared_data, device, expected_batch_size
):
    hour, night = (plan_space(shared_data / "highway", s, device=device) for s in (3600, 3e5))
    assert hour.image_sizes[-1] <= 256 < night.image_sizes[-1]
    assert (hour.rung_count, night.rung_count) == (3, 4)
    assert night.axes.get("batch_size") == expected_batch_size
