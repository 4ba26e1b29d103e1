"""Latency against load."""

from matplotlib.figure import Figure


def plot(path, title, across, up, lines):
    """`lines` has, by name, a point (clients, across, up) for each load."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel=across, ylabel=up)
    for name, points in lines.items():
        _, xs, ys = zip(*points, strict=True)
        (line,) = axes.plot(xs, ys, marker="o", label=name)
        for clients, x, y in points:
            axes.annotate(
                clients, (x, y), (-9, 5), textcoords="offset points", fontsize=8, color=line.get_color()
            )
    axes.set(xlim=0, ylim=0)
    axes.grid(alpha=0.3)
    axes.legend(title="Labels count the clients", fontsize=9, title_fontsize=8)
    figure.savefig(path, dpi=110, metadata={"Software": None})
