"""The trade-off as an SVG. The same results give the same bytes."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from benchmarks.memory.tradeoff import Point

_EASYDP, _TRAINER = "#0b63b5", "#c8501e"
_STYLE = {"svg.hashsalt": "easydp", "svg.fonttype": "none", "font.size": 9}
_NEAR = 7  # points from a marker to its label
_OFFSETS = [(x * _NEAR * far, y * _NEAR * far) for far in range(1, 9) for y in (0, 1, -1) for x in (1, -1, 0) if x or y]


def draw(points: list[Point], path: Path) -> None:
    with matplotlib.rc_context(_STYLE):
        figure = chart(points)
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))


def chart(points: list[Point]) -> Figure:
    figure = Figure(figsize=(7, 4.2))
    FigureCanvasAgg(figure)
    axes = figure.add_axes((0.09, 0.12, 0.89, 0.85))
    for name, peer, colour, marker in (("easydp", False, _EASYDP, "o"), ("Hugging Face Trainer", True, _TRAINER, "s")):
        own = [point for point in points if bool(point.contender.peer) == peer]
        sizes = [point.size for point in own]
        axes.vlines(sizes, [min(p.speeds) for p in own], [max(p.speeds) for p in own], colour, alpha=0.4, linewidth=1)
        axes.plot(sizes, [point.speed for point in own], marker, color=colour, markersize=5, label=name)
    axes.set_xlim(0, 1.15 * max(point.size for point in points))
    axes.set_ylim(0, 1.15 * max(max(point.speeds) for point in points))
    axes.set(xlabel="peak memory of a rank, GiB (less is better)", ylabel="tokens/s (more is better)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e8e8e8")
    axes.legend(loc="lower right", frameon=False)
    _label(axes, points)
    return figure


def _label(axes: Axes, points: list[Point]) -> None:
    """Each label takes the nearest free place, with a line to its point if that is far."""
    centres = [axes.transData.transform((point.size, point.speed)) for point in points]
    taken = [Bbox([centre, centre]).padded(5) for centre in centres]
    for point in sorted(points, key=lambda point: -point.speed):
        place, colour = (point.size, point.speed), _TRAINER if point.contender.peer else _EASYDP
        label = axes.annotate(point.contender.label, place, (0, 0), textcoords="offset points", color=colour)
        for x, y in _OFFSETS:
            label.set(position=(x, y), ha=_side(x, "left", "right"), va=_side(y, "bottom", "top"))
            box = label.get_window_extent().padded(1)
            if not box.count_overlaps(taken) and axes.bbox.contains(*box.min) and axes.bbox.contains(*box.max):
                break
        taken.append(box)
        if max(abs(x), abs(y)) > _NEAR:
            line = {"arrowstyle": "-", "color": "#999999", "linewidth": 0.5, "shrinkA": 0, "shrinkB": 3}
            axes.annotate("", place, (x, y), textcoords="offset points", arrowprops=line)


def _side(offset: int, positive: str, negative: str) -> str:
    return "center" if not offset else positive if offset > 0 else negative
