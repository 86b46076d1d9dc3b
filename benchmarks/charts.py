"""The chart of docs/performance.md."""

from matplotlib.figure import Figure

OURS, OTHERS = "#1f6fb5", "#9aa3ad"


def speed(path, rates):
    figure = Figure(figsize=(8, 1.7), layout="constrained")
    panels = figure.subplots(1, len(rates), sharey=True, squeeze=False)[0]
    for axes, (workload, results) in zip(panels, rates.items()):
        colours = [OURS if name == "erniekit" else OTHERS for name in results]
        bars = axes.barh(list(results), list(results.values()), color=colours)
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.set(title=workload, xlabel="rows a second")
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=100)
