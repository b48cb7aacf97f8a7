"""The CPU kernels' targets, and how the races fare against them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from kvplug_bench.cpu.race import Race
from kvplug_bench.cpu.workload import CACHE_TYPES, CpuWorkload

# No ratio is asked for that would need more of a limit than this.
MEMORY_SHARE, ARITHMETIC_SHARE = 0.8, 0.7

NEVER_SLOWER = "Decode is never slower than the fastest peer of its cache type"
TWICE = "Float32 decode is 2x the fastest peer, by geometric mean"
AT_THE_LIMIT = "Decode of a large cache reaches 80% of the limit"
SIXTEEN_BITS = "A large 16-bit cache is 1.5x as fast as float32"
EIGHT_BITS = "A large 8-bit cache is faster than the 16-bit ones"
PREFILL_LEAD = "Prefill and MLAPrefill are 1.2x the fastest peer"
PREFILL_PEAK = "Prefill and MLAPrefill reach 70% of the FMA peak"
DRAFTS = "8 drafts cost at most 1.2x one decode, or their FMA time"
WRITE = "ReshapeAndCache runs at 70% of memcpy"
TARGETS = (NEVER_SLOWER, TWICE, AT_THE_LIMIT, SIXTEEN_BITS, EIGHT_BITS, PREFILL_LEAD, PREFILL_PEAK, DRAFTS, WRITE)
SHARES = (AT_THE_LIMIT, PREFILL_PEAK, WRITE)


@dataclass(frozen=True)
class Verdict:
    target: str
    row: str
    found: float
    needed: float

    @property
    def margin(self) -> float:
        """1 or more if it is met."""
        return self.needed / self.found if self.target == DRAFTS else self.found / self.needed

    @property
    def met(self) -> bool:
        return self.margin >= 1

    @property
    def figures(self) -> str:
        """With more digits if a miss would read as a tie."""
        for more in range(4):
            form = f"{{:.{more}%}}" if self.target in SHARES else f"{{:.{2 + more}f}}x"
            found, needed = form.format(self.found), form.format(self.needed)
            if self.met or found != needed:
                break
        return f"{found} against {needed}"


def judge(races: Sequence[Race], last_level_cache_bytes: int) -> list[Verdict]:
    verdicts = []
    for race in races:
        is_large = race.work.kind == "decode" and race.work.cache_bytes > last_level_cache_bytes
        for target, found, needed in (*_figures(race), *(_large_figures(race, races) if is_large else ())):
            verdicts.append(Verdict(target, race.title, found, needed))
    decodes = [race for race in races if (race.work.kind, race.work.cache) == ("decode", "float32")]
    if pairs := [(race.speedup, _capped(2, race.speedup, race)) for race in decodes if race.speedup]:
        verdicts.append(Verdict(TWICE, f"{len(pairs)} rows", *map(geometric_mean, zip(*pairs, strict=True))))
    return sorted(verdicts, key=lambda verdict: TARGETS.index(verdict.target))


def summary(verdicts: Sequence[Verdict]) -> list[list[str]]:
    """For each target: how many rows meet it, and the row that does worst."""
    rows = []
    for target in dict.fromkeys(verdict.target for verdict in verdicts):
        own = [verdict for verdict in verdicts if verdict.target == target]
        met, worst = sum(verdict.met for verdict in own), min(own, key=lambda verdict: verdict.margin)
        rows.append([target, "met" if worst.met else "missed", f"{met} of {len(own)}", f"{worst.figures}: {worst.row}"])
    return rows


def draft_cost(race: Race) -> float:
    """Its time over the larger of one decode's and its own FMA time."""
    return 1 / max(race.over_baseline or 0, race.arithmetic_share)


def _figures(race: Race) -> Iterator[tuple[str, float, float]]:
    kind = race.work.kind
    if kind == "decode" and race.speedup:
        yield NEVER_SLOWER, race.speedup, 1
    if kind == "prefill":
        if race.speedup:  # the peak is float32's, which is no limit for bfloat16 products
            yield PREFILL_LEAD, race.speedup, _capped(1.2, race.speedup, race) if race.work.cache == "float32" else 1.2
        yield PREFILL_PEAK, race.arithmetic_share, ARITHMETIC_SHARE
    if kind == "drafts":
        yield DRAFTS, draft_cost(race), 1 / _capped(1 / 1.2, 1 / draft_cost(race), race)
    if kind == "write" and race.speedup:
        yield WRITE, race.speedup, 0.7


def _large_figures(race: Race, races: Sequence[Race]) -> Iterator[tuple[str, float, float]]:
    yield AT_THE_LIMIT, race.share, 0.8
    if race.over_baseline and _bits(race) == 16:
        yield SIXTEEN_BITS, race.over_baseline, _capped(1.5, race.over_baseline, race)
    wider = [other.over_baseline for other in races if _bits(other) == 16 and _step(other) == _step(race)]
    if race.over_baseline and _bits(race) == 8 and (best := max(filter(None, wider), default=0)):
        yield EIGHT_BITS, race.over_baseline / best, _capped(1, race.over_baseline / best, race)


def _capped(wanted: float, found: float, race: Race) -> float:
    """The ratio that is wanted, or the one that the race would have at the limit's share, if that is less."""
    return min(wanted, found / max(race.memory_share / MEMORY_SHARE, race.arithmetic_share / ARITHMETIC_SHARE))


def _bits(race: Race) -> int:
    return 8 * CACHE_TYPES[race.work.cache].itemsize


def _step(race: Race) -> object:
    work = race.work
    return isinstance(work, CpuWorkload) and (work.kind, work.shape, work.batch, work.context, race.threads)
