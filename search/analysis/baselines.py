"""The baselines of every study: the first and last rows of the paper's ablation."""

from msgspec.structs import replace

from ...blocks.config import Candidate, Recipe
from ...blocks.presets import PRESETS
from ..config.search_space import get_default_stride
from ..storage.schema import Plan

BASELINE_ROWS = "yolov5s", "shuffle-dw-wiou"


def get_baseline_candidates(plan: Plan) -> dict[str, Candidate]:
    """Return the baselines of `plan` by preset name. An ablation has none.

    They use the study's largest image size and its fixed recipe values, but their own losses.
    """
    if not plan.policy.has_baselines:
        return {}
    size = plan.space.image_sizes[-1]
    recipe = {
        key: axis[0]
        for key, axis in plan.space.axes.items()
        if key in Recipe.__struct_fields__
        and key not in ("loss", "min_image_size")
        and len(axis) == 1
    }

    def adapt_preset(preset: Candidate) -> Candidate:  # `apply_overrides` would import torch
        stride = get_default_stride(preset)
        architecture = replace(preset.architecture, image_size=size, finest_stride=stride)
        return Candidate(architecture, replace(preset.recipe, **recipe))

    return {row: adapt_preset(PRESETS[row]) for row in BASELINE_ROWS}
