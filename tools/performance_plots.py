"""The plots of docs/performance.md, as SVG."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from kvplug_bench.cpu.race import OURS, Race
from kvplug_bench.cpu.workload import CACHE_TYPES
from performance_tables import grouped, of_kind, size, threads

# Told apart by shape as well as by colour.
MARKS = dict(zip(CACHE_TYPES, ("C0o", "C1s", "C2D", "C3^", "C4v"), strict=True))
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "kvplug",
    "font.size": 9,
    "lines.markersize": 4,
    "legend.frameon": False,
}
STYLE |= {"axes.grid": True, "grid.color": "0.92", "axes.spines.top": False, "axes.spines.right": False}
WIDTH = 9


@matplotlib.rc_context(STYLE)
def op_plots(races: Sequence[Race], last_level_cache_bytes: int) -> dict[str, str]:
    decodes = of_kind(races, "decode")
    return {
        "decode": _ratios(decodes, target=1),
        "prefill": _ratios(of_kind(races, "prefill"), target=1.2),
        "share": _shares(decodes, last_level_cache_bytes),
        "context": _context_growth(decodes),
    }


@matplotlib.rc_context(STYLE)
def batch_plot(races: Sequence[Race]) -> str:
    figure = Figure((WIDTH / 2, 2.8), layout="constrained")
    axes, work = figure.subplots(), races[0].work
    _growth(axes, races, _batch, "Batch")
    axes.set(title=f"{work.shape} at {work.context:,}, {work.cache}, {threads(races[0])}", ylabel="Milliseconds")
    return _svg(figure)


def _ratios(races: Sequence[Race], target: float) -> str:
    """Each bar spans a race's rounds."""
    races = [race for race in races if race.speedup]
    rows, caches = list(grouped(races, size)), list(grouped(races, lambda race: race.work.cache))
    figure = Figure((WIDTH, 1.2 + len(rows) * (0.14 + 0.04 * len(caches))), layout="constrained")
    for axes, panel in _panels(figure, grouped(races, threads)):
        for cache, own in grouped(panel, lambda race: race.work.cache).items():
            places = [rows.index(size(race)) + 0.7 * ((caches.index(cache) + 0.5) / len(caches) - 0.5) for race in own]
            lows, highs = zip(*(race.speedup_range or () for race in own), strict=True)
            axes.hlines(places, lows, highs, MARKS[cache][:2], linewidth=1)
            axes.plot([race.speedup for race in own], places, MARKS[cache], label=cache)
        axes.axvline(target, color="0.3", linestyle="--", linewidth=1)
        axes.set(xscale="log", xlabel="Speed over the fastest peer", ylim=(len(rows) - 0.5, -0.5))
        axes.set_yticks(range(len(rows)), rows)
        axes.set_yticks([row + 0.5 for row in range(len(rows))], minor=True)
        axes.tick_params(axis="y", which="both", length=0)
        axes.grid(False, axis="y")
        axes.grid(True, axis="y", which="minor")
    for axes in figure.axes:
        low, high = axes.get_xlim()
        ticks = [tick for tick in (0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8, 12, 16) if low <= tick <= high]
        axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
    return _svg(figure)


def _shares(races: Sequence[Race], last_level_cache_bytes: int) -> str:
    figure = Figure((WIDTH, 3.2), layout="constrained")
    for axes, panel in _panels(figure, grouped(races, threads)):
        for cache, own in grouped(panel, lambda race: race.work.cache).items():
            axes.plot(
                [race.work.cache_bytes / 2**20 for race in own], [race.share for race in own], MARKS[cache], label=cache
            )
        ends = [last_level_cache_bytes, max(2 * last_level_cache_bytes, *(race.work.cache_bytes for race in panel))]
        axes.plot([end / 2**20 for end in ends], [0.8, 0.8], "--", color="0.3", linewidth=1, label="target")
        axes.set(xscale="log", xlabel="The step's cache, MiB", ylim=(0, 1.05 * max(1, *(race.share for race in races))))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.axes[0].set_ylabel("Share of the limit that binds")
    return _svg(figure)


def _context_growth(races: Sequence[Race]) -> str:
    first, most_threads = races[0], max(race.threads for race in races)
    setting = first.work.cache, _batch(first), most_threads
    races = [race for race in races if (race.work.cache, _batch(race), race.threads) == setting]
    figure = Figure((WIDTH, 2.8), layout="constrained")
    for axes, panel in _panels(figure, grouped(races, lambda race: race.work.shape)):
        _growth(axes, panel, lambda race: race.work.context, "Context")
    figure.axes[0].set_ylabel(f"Milliseconds\n{first.work.cache}, batch {_batch(first)}, {threads(races[0])}")
    return _svg(figure)


def _growth(axes: Any, races: Sequence[Race], amount: Callable[[Race], int], label: str) -> None:
    amounts = [*map(amount, races)]
    axes.loglog(amounts, [race.milliseconds[OURS] for race in races], "C0o-", label=OURS)
    peers = [race.milliseconds.get(race.fastest_peer or "", float("nan")) for race in races]
    axes.loglog(amounts, peers, "C7s--", label="the fastest peer")
    axes.set_xticks(amounts, [f"{each:,}" for each in amounts])
    axes.set_xlabel(label)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()


def _batch(race: Race) -> int:
    return getattr(race.work, "batch", 1)


def _panels(figure: Figure, groups: dict[str, list[Race]]) -> Iterator[tuple[Any, list[Race]]]:
    row = figure.subplots(1, max(len(groups), 1), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (title, races) in zip(row, groups.items(), strict=False):
        axes.set_title(title)
        yield axes, races


def _svg(figure: Figure) -> str:
    if (entries := figure.axes[0].get_legend_handles_labels())[0]:
        figure.legend(*entries, loc="outside upper center", ncols=len(entries[0]))
    figure.savefig(text := io.StringIO(), format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    # A tenth of a point is fine enough, and the browser's own font needs no list of fallbacks.
    svg = re.sub(r"(\d\.\d)\d{3,}", r"\1", text.getvalue())
    return re.sub(r"\n +", "\n", re.sub(r"'DejaVu Sans'[^;\"]*", "sans-serif", svg))
