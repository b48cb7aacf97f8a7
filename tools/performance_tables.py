"""The tables of docs/performance.md, by the names of their regions."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import geometric_mean, median
from typing import Any, TypeVar

from generate import table
from kvplug_bench.cpu import verdicts
from kvplug_bench.cpu.race import OURS, Race
from kvplug_bench.cpu.workload import CpuWorkload

Item = TypeVar("Item")
Report = Mapping[str, Any]
Cells = Mapping[str, str]

SHORT_NAMES = {"GroupQueryAttention": "GQA", "torch SDPA": "SDPA"}


def grouped(items: Iterable[Item], key: Callable[[Item], str]) -> dict[str, list[Item]]:
    groups: dict[str, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def pivot(corner: str, rows: Iterable[tuple[str, Cells]]) -> str:
    """Cells that come under the same row name share a row."""
    merged: dict[str, dict[str, str]] = {}
    for name, cells in rows:
        merged.setdefault(name, {}).update(cells)
    columns = list(dict.fromkeys(column for cells in merged.values() for column in cells))
    body = ([name, *(cells.get(column, "") for column in columns)] for name, cells in merged.items())
    return table([corner, *columns], body)


def bold(text: str, is_miss: bool) -> str:
    return f"**{text}**" if is_miss else text


def folded(title: str, text: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{text}\n</details>\n"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def threads(race: Race) -> str:
    return race.title.rpartition(", ")[2]


def size(race: Race) -> str:
    return f"{race.work.shape}, {getattr(race.work, 'batch', 1)} x {race.work.context:,}"


def of_kind(races: Iterable[Race], kind: str) -> list[Race]:
    return [race for race in races if race.work.kind == kind]


class OpTables:
    """A figure that misses its target is bold."""

    def __init__(self, races: Sequence[Race], last_level_cache_bytes: int) -> None:
        self.races, self.cache_bytes = races, last_level_cache_bytes
        self.verdicts = verdicts.judge(races, last_level_cache_bytes)
        self.misses = {(verdict.row, verdict.target) for verdict in self.verdicts if not verdict.met}

    def targets(self) -> str:
        rows = ([name, bold(word, word != "met"), *rest] for name, word, *rest in verdicts.summary(self.verdicts))
        return table(["Target", "", "Rows that meet it", "The worst row"], rows)

    def limits(self) -> str:
        def cells(races: list[Race]) -> Cells:
            memory = [race.memory_gigabytes_per_second for race in races if race.memory_gigabytes_per_second]
            rates = {"Memory, GB/s": memory, "Float32 FMA, GFLOPS": [race.peak_gigaflops for race in races]}
            return {
                name: f"{median(each):.1f} ({min(each):.1f}-{max(each):.1f})" for name, each in rates.items() if each
            }

        return pivot("Limit", ((name, cells(races)) for name, races in grouped(self.races, threads).items()))

    def decode(self) -> str:
        def cells(races: list[Race]) -> Cells:
            large = [race for race in races if race.work.cache_bytes > self.cache_bytes]
            return {
                "Over the fastest peer": _mean(race.speedup for race in races),
                "Large caches: over float32": _mean(race.over_baseline for race in large),
                "Large caches: share of the limit": _mean((race.share for race in large), "{:.0%}"),
            }

        groups = grouped(of_kind(self.races, "decode"), lambda race: f"{race.work.cache}, {threads(race)}")
        return pivot("Cache", ((name, cells(races)) for name, races in groups.items()))

    def decode_rows(self) -> str:
        groups = grouped(of_kind(self.races, "decode"), lambda race: race.work.cache).items()
        return "\n".join(folded(f"Every row in {cache}", self._side_by_side(races, size)) for cache, races in groups)

    def prefill(self) -> str:
        races = of_kind(self.races, "prefill")
        return self._side_by_side(races, lambda race: f"{race.work.shape}, {race.work.context:,}, {race.work.cache}")

    def layer(self) -> str:
        return self._side_by_side(of_kind(self.races, "layer"), lambda race: f"At {race.work.context:,}")

    def drafts(self) -> str:
        def cell(race: Race) -> str:
            cost = self._marked(f"{verdicts.draft_cost(race):.2f}x", race, verdicts.DRAFTS)
            return f"{cost} ({1 / (race.over_baseline or 1):.1f})"

        return self._by_type("drafts", size, cell)

    def write(self) -> str:
        def name(race: Race) -> str:
            return f"{race.work.context:,} tokens of {race.work.shape.partition('/')[2]}"

        return self._by_type("write", name, lambda race: self._marked(f"{race.speedup:.0%}", race, verdicts.WRITE))

    def _by_type(self, kind: str, name: Callable[[Race], str], cell: Callable[[Race], str]) -> str:
        races = of_kind(self.races, kind)
        return pivot("", ((f"{name(race)}, {threads(race)}", {race.work.cache: cell(race)}) for race in races))

    def _side_by_side(self, races: Sequence[Race], name: Callable[[Race], str]) -> str:
        """A block of columns for each thread count."""
        blocks = [[self._cells(race) for race in row] for row in grouped(races, name).values()]
        columns = [list(dict.fromkeys(key for cells in block for key in cells)) for block in zip(*blocks, strict=True)]
        body = (
            [title, *(cells.get(key, "") for cells, keys in zip(row, columns, strict=True) for key in keys)]
            for title, row in zip(grouped(races, name), blocks, strict=True)
        )
        return table(["", *(key for keys in columns for key in keys)], body) if races else "Not measured.\n"

    def _cells(self, race: Race) -> Cells:
        cells = {f"ms on {threads(race)}": number(race.milliseconds[OURS])}
        if race.fastest_peer and race.speedup_range:
            low, high = race.speedup_range
            speed = self._marked(f"{race.speedup:.2f}x", race, verdicts.NEVER_SLOWER, verdicts.PREFILL_LEAD)
            cells["Speed"] = f"{speed} ({low:.2f}-{high:.2f}) {_short_name(race.fastest_peer)}"
        if race.over_baseline:
            text = f"{race.over_baseline:.2f}x"
            cells["Over float32"] = self._marked(text, race, verdicts.SIXTEEN_BITS, verdicts.EIGHT_BITS)
        share = self._marked(f"{race.share:.0%}", race, verdicts.AT_THE_LIMIT, verdicts.PREFILL_PEAK)
        return cells | {"Share": f"{share} {'memory' if race.memory_share > race.arithmetic_share else 'FMA'}"}

    def _marked(self, text: str, race: Race, *targets: str) -> str:
        return bold(text, any((race.title, target) in self.misses for target in targets))


def _short_name(peer: str) -> str:
    library, _, route = peer.partition(", ")
    return f"{SHORT_NAMES.get(library, library)} {route.removeprefix('group ')}".strip()


def _mean(values: Iterable[float | None], form: str = "{:.2f}x") -> str:
    known = [value for value in values if value]
    return f"{form} ({form}-{form})".format(geometric_mean(known), min(known), max(known)) if known else ""


def op_regions(races: Sequence[Race], report: Report, pool_report: Report) -> dict[str, str]:
    tables = OpTables(races, report["last_level_cache_bytes"])
    names = ("targets", "limits", "decode", "decode_rows", "prefill", "layer", "drafts", "write")
    regions = {name.replace("_", "-"): getattr(tables, name)() for name in names}
    return regions | {"machine": _machine(races, report), "pool": _pool(pool_report)}


def _machine(races: Sequence[Race], report: Report) -> str:
    names = ("onnxruntime", "torch", "transformers", "llama.cpp")
    lines = [
        f"- CPU: {report['cpu']}, with {report['last_level_cache_bytes'] >> 20} MiB of last-level cache, "
        f"running kvplug's `{report['kernels']}` kernels.",
        f"- Peers: {', '.join(f'{name} {report[name]}' for name in names if report[name])}.".replace(
            "llama.cpp ", "llama.cpp's "
        ),
    ]
    if report["narrowing"]:
        lines.append(f"- Only part of the grid was run: `{' '.join(report['narrowing'])}`.")
    works = (CpuWorkload(**work) for work in report["too_large"])
    if sizes := dict.fromkeys(f"{work.shape} at {work.batch} x {work.context:,}" for work in works):
        lines.append(f"- Left out for lack of memory: {' and '.join(sizes)}.")
    for name, reason in dict.fromkeys(item for race in races for item in race.left_out.items()):
        lines.append(f"- {name} could not take every row. {reason}")
    return "\n".join(lines)


def _pool(report: Report) -> str:
    def cells(pool: Report) -> Cells:
        growth = "not measured" if pool["extra_megabytes"] is None else f"{pool['extra_megabytes']:.1f} MB"
        return {"ms": number(pool["milliseconds"]), "The process grew by": growth}

    rows = ((f"In a pool of {pool['pool_megabytes']:,.0f} MB", cells(pool)) for pool in report["pools"])
    return pivot(report["pooled"].capitalize(), rows)


def model_regions(report: Report) -> dict[str, str]:
    def is_miss(row: Report) -> bool:
        return bool(row["target"] and row["ratio"] < row["target"])

    def line(row: Report) -> list[str]:
        speed = "{} ({:.2f}-{:.2f})".format(bold(f"{row['ratio']:.2f}x", is_miss(row)), *row["spread"])
        figures = [f"{number(row['ours'])} {row['unit']}", f"{number(row['peer'])}, {row['peer_name']}", speed]
        return [row["name"], *figures, f"{row['target']:.1f}x" if row["target"] else "", f"{row['agreement']:.0%}"]

    judged = [row for row in report["rows"] if row["target"]]
    missed = [f"{row['name']} ({row['ratio']:.2f}x against {row['target']:.1f}x)" for row in judged if is_miss(row)]
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items() if version)
    notes = "".join(f"- {row['name']}: {row['note']}\n" for row in report["rows"] if row["note"])
    return {
        "model-targets": f"The [whole model](#a-whole-model) meets {len(judged) - len(missed)} of its {len(judged)} "
        + ("targets." if not missed else f"targets. **Missed:** {'; '.join(missed)}."),
        "model": f"In {report['dtype']}, on {report['threads']} threads of the {report['cpu']}, with {versions}.\n\n"
        + table(["", "kvplug", "Compared with", "Speed", "Target", "Equal answers"], map(line, report["rows"]))
        + f"\n{notes}",
    }


def published_regions(rows: Sequence[Report]) -> dict[str, str]:
    """A row from a test has its region, its name and its cells."""
    regions = grouped(rows, lambda row: row["region"])
    return {name: pivot("", ((row["row"], row["cells"]) for row in own)) for name, own in regions.items()}
