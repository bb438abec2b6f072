"""Latency against throughput, a point for each level."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from shardline_bench.traffic.figures import Figures
from shardline_bench.traffic.results import Results

_TITLES = {
    "latency": "Whole request",
    "first_token": "First token",
    "per_token": "Each later token",
    "between_chunks": "Between chunks",
}


def write_plot(results: Results, path: Path) -> None:
    wanted = {"latency", "first_token", "per_token", *(goal.latency for goal in results.goals)}
    measured = {name for level in results.levels for name in level.latency_ms}
    names = [name for name in _TITLES if name in wanted & measured] or ["latency"]
    figure = Figure((max(4.4 * len(names), 7), 4.2), dpi=120, layout="constrained")
    title = f"{results.settings['model']}: each point is a {results.kind}"
    figure.suptitle(title, parse_math=False)
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        _draw(axes, results, name)
    figure.savefig(path)


def _draw(axes: Axes, results: Results, name: str) -> None:
    levels = sorted((e for e in results.levels if name in e.latency_ms), key=lambda e: e.load)
    goals = [goal for goal in results.goals if goal.latency == name]
    upper = goals[0].statistic if goals else "p99"

    def point(level: Figures, statistic: str) -> tuple[float, float]:
        speed = level.tokens_per_second or level.requests_per_second
        return speed, level.latency_ms[name][statistic]

    for statistic in dict.fromkeys((upper, "p50")):
        points = [point(level, statistic) for level in levels]
        axes.plot([x for x, _ in points], [y for _, y in points], "o-", label=statistic)
    for goal in goals:
        label = f"goal for {goal.statistic}"
        axes.axhline(goal.milliseconds, color="grey", linestyle="--", label=label)
    for level in levels:
        at = point(level, upper)
        axes.annotate(f"{level.load:g}", at, (-7, 6), textcoords="offset points", ha="right")
        if level is results.best:
            axes.plot(*at, "*", color="green", markersize=17, label="highest within goals")
    unit = "tokens/s" if any(level.tokens_per_second for level in levels) else "requests/s"
    axes.set(title=_TITLES[name], xlabel=unit, ylabel="ms")
    axes.set_xlim(0, 1.05 * axes.get_xlim()[1])
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
