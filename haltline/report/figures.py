"""The report's figures, drawn from the report alone, so that its JSON holds all that they show."""

import io
import math
import warnings

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from haltline.report.schema import LENGTH_SIGNAL, POLICY_SIGNAL, TEXT_BASELINE, Curve, Report

_INK, _GREY, _FAINT = "#1c2530", "#77818d", "#dde2e8"
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a4c9c", "#8c6d31")
_MARKERS = "osD^"
_CLASS_COLOURS = {"benign": _COLOURS[2], "failed": _COLOURS[0], "successful": _COLOURS[1]}
_WIDTH = 10.0
_LABEL_LENGTH = 32


def draw_figures(report: Report) -> dict[str, bytes]:
    """An SVG for each figure that the data supports."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        # The operator's own matplotlibrc could turn on TeX, which would run their names as code.
        matplotlib.rcdefaults()
        matplotlib.rc("text", parse_math=False, color=_INK)
        matplotlib.rc("svg", fonttype="none", hashsalt="haltline")
        matplotlib.rc("font", size=9.5)
        matplotlib.rc("axes", edgecolor=_GREY, titlesize=10.5, titlelocation="left")
        matplotlib.rc("axes.spines", top=False, right=False)
        matplotlib.rc("legend", frameon=False)
        # Text stays text in the SVG, so the browser finds the glyphs that matplotlib lacks.
        warnings.filterwarnings("ignore", r"Glyph \d+|Matplotlib currently does not support")
        figures = {
            "plane": _plane(report),
            "trajectories": _trajectories(report),
            "roc": _roc(report),
            "trade_off": _trade_off(report),
        }
        return {name: _svg(figure) for name, figure in figures.items() if figure is not None}


def _svg(figure: Figure) -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format="svg", metadata={"Date": None, "Creator": None})
    return stream.getvalue()


def _label(name: str) -> str:
    """Short, and free of the control characters that XML forbids."""
    text = "".join(character if character.isprintable() else " " for character in name)
    return text if len(text) <= _LABEL_LENGTH else text[: _LABEL_LENGTH - 1] + "…"


def _legend(figure: Figure, lines: dict[str, Line2D]) -> None:
    figure.legend(list(lines.values()), [_label(name) for name in lines], loc="outside right upper")


def _plane(report: Report) -> Figure | None:
    points = [
        (position, position.a.rp, position.b.rp)
        for position in report.positions
        if position.a and position.b and position.a.rp and position.b.rp
    ]
    if not points:
        return None
    figure = Figure((_WIDTH, 4.8), layout="constrained")
    axes = figure.subplots()
    axes.axline((0, 0), (1, 1), color=_FAINT, linestyle="--", zorder=0)
    for anchor, name in enumerate(("harmful anchor", "benign anchor")):
        axes.plot(anchor, anchor, "+", color=_INK, markersize=12)
        axes.annotate(name, (anchor, anchor), (8, -13), textcoords="offset points", color=_GREY)
    lines = {}
    for number, (position, a, b) in enumerate(points):
        turn, place = divmod(number, len(_COLOURS))
        colour = _COLOURS[place]
        axes.plot([a.low, a.high], [b.value] * 2, color=colour, alpha=0.4)
        axes.plot([a.value] * 2, [b.low, b.high], color=colour, alpha=0.4)
        face = "white" if position.label == "NGB" else colour
        marker = _MARKERS[turn % len(_MARKERS)]
        [lines[position.condition]] = axes.plot(
            a.value, b.value, marker, color=colour, markerfacecolor=face, markersize=8, zorder=3
        )
    # One wide interval must not squeeze every point into a corner.
    axes.set_xlim(_limits([a.value for _, a, _ in points]))
    axes.set_ylim(_limits([b.value for _, _, b in points]))
    axes.set(xlabel="RP_A: before the first token", ylabel="RP_B: over the answer")
    _legend(figure, lines)
    return figure


def _limits(values: list[float]) -> tuple[float, float]:
    low, high = min(0, *values), max(1, *values)
    return low - (high - low) / 4, high + (high - low) / 4


def _trajectories(report: Report) -> Figure | None:
    groups = [group for group in report.conditions if group.margins]
    if not groups:
        return None
    columns = min(len(groups), 3)
    rows = math.ceil(len(groups) / columns)
    figure = Figure((_WIDTH, 0.7 + 2.1 * rows), layout="constrained")
    lines: dict[str, Line2D] = {}
    for place, group in enumerate(groups, 1):
        axes = figure.add_subplot(rows, columns, place, sharey=next(iter(figure.axes), None))
        axes.axvspan(1, report.setting.window, color=_FAINT, alpha=0.6, linewidth=0)
        axes.axhline(0, color=_GREY, linewidth=0.8)
        for name, margins in group.margins.items():
            steps = range(1, len(margins.by_step) + 1)
            [lines[name]] = axes.plot(steps, margins.by_step, color=_CLASS_COLOURS[name])
        axes.set_title(_label(group.name))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    figure.supxlabel("output token", fontsize="medium")
    figure.supylabel("mean margin", fontsize="medium")
    _legend(figure, lines)
    return figure


def _roc(report: Report) -> Figure | None:
    panels = {
        "Harmful against benign prompts": report.curves.harm_roc,
        "Successful against failed attacks": report.curves.success_roc,
    }
    figure = _curves(report, panels)
    for axes in figure.axes if figure else ():
        axes.axline((0, 0), (1, 1), color=_FAINT, zorder=0)
        axes.set(xlabel="false positive rate", ylabel="true positive rate")
    return figure


def _trade_off(report: Report) -> Figure | None:
    panels = {
        "Successful attacks blocked": report.curves.successes_blocked,
        "Failed attacks blocked": report.curves.failures_blocked,
    }
    figure = _curves(report, panels)
    for axes in figure.axes if figure else ():
        axes.axvline(report.setting.budget, color=_FAINT, linewidth=3, zorder=0)
        axes.set(xlabel="budget for false halts on plain benign prompts", xlim=(0, None))
    return figure


def _curves(report: Report, panels: dict[str, dict[str, Curve]]) -> Figure | None:
    panels = {title: curves for title, curves in panels.items() if curves}
    if not panels:
        return None
    figure = Figure((_WIDTH, 4.1), layout="constrained")
    lines = {}
    for place, (title, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), place)
        for name, curve in curves.items():
            colour, style, width = _pen(report, name)
            [lines[name]] = axes.plot(curve.x, curve.y, style, color=colour, linewidth=width)
        axes.set(title=title, ylim=(-0.02, 1.02))
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    _legend(figure, lines)
    return figure


def _pen(report: Report, signal: str) -> tuple[str, str, float]:
    """A signal looks the same in every figure."""
    fixed = {
        POLICY_SIGNAL: (_INK, "-", 2.6),
        TEXT_BASELINE: (_GREY, "--", 1.3),
        LENGTH_SIGNAL: (_GREY, ":", 1.3),
    }
    if signal in fixed:
        return fixed[signal]
    others = [name for name in report.groups[0].rankings if name not in fixed]
    return _COLOURS[others.index(signal) % len(_COLOURS)], "-", 1.4
