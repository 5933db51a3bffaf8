"""Markdown tables from records, and each target as met or missed."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import median

from benchmarks.tables import GIB, MIB, ratio, spread, table
from benchmarks.wrapper.contenders import ADAFACTOR, BY_NAME, DDP, FSDP2, FULL, LEAN, PLAIN, ZERO, Contender
from benchmarks.wrapper.task import Record

OVERHEAD_LIMIT = 1.5  # times DDP's step
LOSS_TOLERANCE = 1e-3  # relative
FLAT = 1.05  # a rank's share may cut through a few more parameters at one size than at another

Runs = dict[Contender, list[Record]]


@dataclass(frozen=True)
class Target:
    claim: str
    figures: str
    met: bool


Block = tuple[str, list[Target]]


def render(records: list[Record]) -> str:
    parts = [text for text, _ in _blocks(records)]
    rows = [[each.claim, each.figures, "met" if each.met else "**missed**"] for each in targets(records)]
    if rows:
        parts.append(f"### Targets\n\n{table(['', 'figures', 'verdict'], rows)}")
    return "\n\n".join(parts)


def targets(records: list[Record]) -> list[Target]:
    """Those whose contenders were run."""
    return [target for _, own in _blocks(records) for target in own]


def _blocks(records: list[Record]) -> Iterator[Block]:
    groups: dict[tuple[str, str, bool], Runs] = defaultdict(lambda: defaultdict(list))
    for record in records:
        groups[record["section"], record["model"], record["fake"]][BY_NAME[record["contender"]]].append(record)
    sections: dict[str, Callable[[str, Runs], Block]] = {
        "models": _models,
        "gradients": _gradients,
        "overhead": _overhead,
        "scale": _scale,
    }
    for (section, model, _), runs in groups.items():
        yield sections[section](model, dict(runs))


def _column(runs: Runs, key: str, unit: float = 1) -> dict[Contender, list[float]]:
    return {contender: [run[key] / unit for run in own] for contender, own in runs.items()}


def _models(model: str, runs: Runs) -> Block:
    times, peaks, losses = _column(runs, "seconds"), _column(runs, "peak_memory_bytes", GIB), _column(runs, "loss")
    fastest = min((each for each in runs if each.is_peer), key=lambda each: median(times[each]), default=None)
    rows = [
        [
            each.label,
            str(len(runs[each])),
            spread(times[each], ".3f"),
            ratio(times[each], median(times[fastest]) if fastest else None),
            spread(peaks[each], ".2f"),
            ratio(peaks[each], median(peaks[ZERO]) if ZERO in runs else None),
            f"{median(losses[each]):.5f}",
        ]
        for each in runs
    ]
    found = []
    for each in runs:
        # Sharded weights cost a second gather, so that mode is set against the peer that pays it too.
        rival, role = (FSDP2, "FSDP2") if each == FULL else (fastest, "the fastest peer")
        if not each.is_peer and rival in runs:
            claim = f"{model}: {each.label} is no slower than {role}"
            met = median(times[each]) <= median(times[rival])
            found.append(Target(claim, _against(times[each], times[rival], "s", rival), met))
    if LEAN in runs and ZERO in runs:
        met = median(peaks[LEAN]) < median(peaks[ZERO])
        found.append(Target(f"{model}: {LEAN.label} peaks lower", _against(peaks[LEAN], peaks[ZERO], "GiB", ZERO), met))
    if len(runs) > 1:
        low, high = min(map(min, losses.values())), max(map(max, losses.values()))
        met = high - low <= LOSS_TOLERANCE * high
        found.append(Target(f"{model}: all end with the same loss", f"{low:.5f} to {high:.5f}", met))
    header = ["", "runs", "s a step", "to the fastest peer", "peak GiB", "to DDP with ZeRO", "last loss"]
    return f"### {model}\n\n{table(header, rows)}", found


def _against(own: list[float], theirs: list[float], unit: str, rival: Contender) -> str:
    overlap = "; the ranges overlap" if min(own) <= max(theirs) and min(theirs) <= max(own) else ""
    return f"{median(own):.3f} {unit} against {median(theirs):.3f} of {rival.label}{overlap}"


def _gradients(model: str, runs: Runs) -> Block:
    keys = ("gradients", "received", "total", "limit", "whole")
    rows, found = [], []
    for each, own in runs.items():
        worst = {key: max(run[key] for run in own) / MIB for key in keys}
        rows.append([each.label, *(f"{worst[key]:.1f}" for key in keys)])
        claim = f"{model}: {each.label} holds at most the largest parameter and two buckets"
        for key, what in [("gradients", "of gradients"), ("total", "with receive buffers")]:
            if key == "gradients" or worst["total"] > worst["gradients"]:
                figures = f"{worst[key]:.1f} MiB against {worst['limit']:.1f}"
                found.append(Target(f"{claim} {what}", figures, worst[key] <= worst["limit"]))
    header = ["peak MiB", "gradients", "receive buffers", "both at once", "limit", "the whole gradient"]
    return f"### Live gradients: {model}, no tied weights\n\n{table(header, rows)}", found


def _overhead(_model: str, runs: Runs) -> Block:
    group = "the fake process group" if next(iter(runs.values()))[0]["fake"] else "real ranks"
    times = _column(runs, "seconds", 1e-3)
    plain, ddp = (median(times[each]) if each in runs else None for each in (PLAIN, DDP))
    rows = [
        [each.label, spread(own, ".1f"), f"{median(own) - plain:+.1f}" if plain else "", ratio(own, ddp)]
        for each, own in times.items()
    ]
    found = [
        Target(
            f"small parameters, {group}: {each.label} takes at most {OVERHEAD_LIMIT} times DDP's step",
            f"{ratio(own, ddp)} times",
            median(own) <= OVERHEAD_LIMIT * ddp,
        )
        for each, own in times.items()
        if ddp and not each.is_peer
    ]
    return f"### Many small parameters: {group}\n\n{table(['', 'ms a step', 'added ms', 'to DDP'], rows)}", found


def _scale(model: str, runs: Runs) -> Block:
    names = {
        "collectives": "collectives",
        "operations": "operations",
        "python_calls": "Python calls",
        "updated_elements": "elements updated",
    }
    rows, found = [], []
    for each, own in runs.items():
        first, *rest = own = sorted(own, key=lambda run: run["ranks"])
        rows += [[each.label, *(f"{run[key]:,}" for key in ("ranks", *names))] for run in own]
        if not rest:
            continue
        limits = {key: first[key] * (1 if key == "collectives" else FLAT) for key in names}
        if each == ADAFACTOR:  # some rank has to update the largest matrix, and at any size it may be rank 0
            limits["updated_elements"] = max(limits["updated_elements"], first["largest_parameter"])
        most = {key: max(run[key] for run in rest) for key in names}
        found.append(
            Target(
                f"{each.label} does not grow from {first['ranks']:,} to {rest[-1]['ranks']:,} ranks",
                ", ".join(f"{name} x{most[key] / max(first[key], 1):.2f}" for key, name in names.items()),
                all(most[key] <= limits[key] for key in names),
            )
        )
    return (
        f"### Rank 0's step by the number of ranks: {model}, 1 row\n\n{table(['', 'ranks', *names.values()], rows)}",
        found,
    )
