"""Draws the docs' charts from benchmarks/results."""

from itertools import groupby

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.report import DOCS, Row, load

OURS, PEER = "#c2410c", "#94a3b8"


def _pairs_of_bars(axes: Axes, labels: list[str], values: dict[str, list[float]]) -> None:
    for shift, colour, (name, own) in zip((-0.2, 0.2), (OURS, PEER), values.items(), strict=True):
        places = [index + shift for index in range(len(labels))]
        bars = axes.barh(places, own, 0.4, label=name, color=colour)
        axes.bar_label(bars, fmt="{:,.0f}", padding=2, fontsize=8)
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)


def _quoted(family: str) -> list[Row]:
    run = load(family, "hopper")
    return [row for row in run.rows if row.stated] if run else []


def _peer(row: Row, start: str) -> str:
    return next(name for name in row.peers() if name.startswith(start))


def _sampling() -> Figure:
    tables = [(name, list(rows)) for name, rows in groupby(_quoted("sampling"), lambda r: r.table)]
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, (table, rows) in zip(figure.subplots(1, len(tables)), tables, strict=True):
        peer = _peer(rows[0], "FlashInfer")
        times = {
            "opkiln": [row.microseconds["opkiln"] for row in rows],
            peer: [row.peers()[peer] for row in rows],
        }
        _pairs_of_bars(axes, [row.label for row in rows], times)
        axes.set(title=table, xlabel="microseconds per call (less is better)")
        axes.legend(frameon=False, loc="upper right")
    return figure


def _whole_models() -> Figure:
    cases: dict[str, list[Row]] = {}
    for row in _quoted("models"):
        cases.setdefault(row.label, []).append(row)
    figure = Figure(figsize=(11, 4), layout="constrained")
    panels = figure.subplots(1, len(cases), sharey=True)
    for axes, (case, rows) in zip(panels, cases.items(), strict=True):
        peer = _peer(rows[0], "llama.cpp")
        rates = {
            "opkiln": [row.tokens * 1e6 / row.microseconds["opkiln"] for row in rows],
            peer: [row.tokens * 1e6 / row.peers()[_peer(row, "llama.cpp")] for row in rows],
        }
        _pairs_of_bars(axes, [row.table.partition(",")[0] for row in rows], rates)
        axes.set(title=case, xticks=[], xlabel="tokens per second")
        axes.margins(x=0.2)
    handles, names = panels[0].get_legend_handles_labels()
    figure.legend(handles, names, frameon=False, ncols=2, loc="outside lower center")
    return figure


def draw() -> None:
    with rc_context({"svg.hashsalt": "opkiln", "svg.fonttype": "none"}):
        for name, figure in (("sampling", _sampling()), ("models", _whole_models())):
            figure.savefig(DOCS / f"{name}.svg", metadata={"Date": None})
