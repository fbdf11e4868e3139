"""The README's chart of the headline workload."""

import matplotlib as mpl
from matplotlib.figure import Figure

LABELS = {"LRU": "an LRU of pools", "connect per request": "a connect for each request"}


def draw(rates, path):
    """Does nothing for a partial run, whose chart would replace a whole one."""
    if "forebay" not in rates or len(rates) < 3:
        return
    names = sorted(rates, key=rates.get)
    figure = Figure(figsize=(7.5, 2.3), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [LABELS.get(name, name) for name in names],
        [rates[name] for name in names],
        color=["#0b6bcb" if name == "forebay" else "#9aa5b1" for name in names],
    )
    axes.bar_label(bars, fmt="{:,.0f}", padding=4)
    axes.margins(x=0.1)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.suptitle("Requests a second: 163 PostgreSQL databases, 30 sockets, 99% done within 1 s", size=11)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "forebay"}):
        figure.savefig(path, metadata={"Date": None})
