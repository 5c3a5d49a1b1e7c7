"""The colors and the matplotlib style that all charts share."""

import gc
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

FRONT_COLOR, OTHER_COLOR, ACCENT_COLOR, LIMIT_COLOR = "#0b6bcb", "#c3cad3", "#b45309", "#b42318"
# Without the front's blue, the baselines' brown and the limits' red.
TRIAL_COLORS = (
    "#009e73",
    "#7b3fc4",
    "#e69f00",
    "#d6409f",
    "#3aa8dc",
    "#6b7f0e",
    "#1f2f6b",
    "#f0704a",
)
TEXT_COLOR, MUTED_COLOR, GRID_COLOR = "#1c2530", "#5d6875", "#e9ecf0"
MATPLOTLIB_STYLE = {
    "text.parse_math": False,  # a $ in a user's name is text
    "font.size": 10,
    "text.color": TEXT_COLOR,
    "axes.labelcolor": TEXT_COLOR,
    "axes.labelpad": 8,
    "axes.edgecolor": OTHER_COLOR,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": GRID_COLOR,
    "legend.frameon": False,
    **{f"{axis}tick.color": OTHER_COLOR for axis in "xy"},
    **{f"{axis}tick.labelcolor": MUTED_COLOR for axis in "xy"},
}


def lighten_color(color: str) -> str:
    """Return the `#rrggbb` value `color` blended with 60% white."""
    return "#" + bytes(round(0.4 * value + 0.6 * 255) for value in bytes.fromhex(color[1:])).hex()


@contextmanager
def use_chart_style() -> Iterator[None]:
    """Replace the caller's matplotlib settings during the block. Create and save figures in it."""
    from matplotlib import style

    # Matplotlib warns of characters that its font lacks.
    with warnings.catch_warnings(action="ignore"), style.context(["default", MATPLOTLIB_STYLE]):
        yield
    gc.collect()  # figures hold their pixels in reference cycles, which are collected too rarely
