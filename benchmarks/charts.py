"""The two charts of docs/performance.md."""

from matplotlib.figure import Figure

OURS, OTHERS = "#1f6fb5", "#9aa3ad"


def speed(path, medians):
    figure = Figure(figsize=(8, 2.4), layout="constrained")
    panels = figure.subplots(1, len(medians), sharey=True, squeeze=False)[0]
    for axes, (workload, results) in zip(panels, medians.items()):
        colours = [OURS if name == "erniekit" else OTHERS for name in results]
        bars = axes.barh(list(results), [rate for rate, _ in results.values()], color=colours)
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.set(title=workload, xlabel="rows a second")
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=100)


def quality(path, curves):
    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    for (name, points), style in zip(curves.items(), ("o-", "s--")):
        axes.plot(*zip(*points), style, label=name, color=OURS if name == "erniekit" else OTHERS)
    axes.set(xlabel="rows trained", ylabel="held-out loss")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)
