"""The look that all plots share."""

import io
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# From Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
COLOURS = {
    "proof": "#0072b2",
    "attack": "#d55e00",
    "unknown": "#e69f00",
    "other": "#009e73",
    "chance": "#767676",
}
_WIDTH, _HEIGHT = 5.6, 3.8
_MARK = "Drawn by jaxtrust"
"""By which a later run knows that it may replace the file."""


def new_axes(ax: "Axes | None" = None) -> "Axes":
    """Gives `ax`, or the axes of a new pyplot figure, in the shared style."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(figsize=(_WIDTH, _HEIGHT), layout="constrained").add_subplot()
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(color="#e6e6e6", linewidth=0.6)
    ax.set_axisbelow(True)
    return ax


def plot_counts(ax: "Axes | None", groups: list[tuple[str, int, str]]) -> "Axes":
    """Draws a bar for each `(name, number of examples, key in COLOURS)`."""
    ax = new_axes(ax)
    names, counts, colours = zip(*groups, strict=True)
    ax.bar_label(ax.barh(names, counts, color=[COLOURS[key] for key in colours]), padding=3)
    ax.invert_yaxis()
    ax.set_xlabel("Examples")
    return ax


def render_plot(plot_fn: Callable[["Axes"], object], kind: str, *, height: float = 0.0) -> bytes:
    """Gives one plot as a file of `kind`, without pyplot and so without a display."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(_WIDTH, max(height, _HEIGHT)), layout="constrained")
    plot_fn(figure.add_subplot())
    figure.savefig(buffer := io.BytesIO(), format=kind, dpi=150, metadata={"Creator": _MARK})
    return buffer.getvalue()
