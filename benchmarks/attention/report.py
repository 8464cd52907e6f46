"""From times to ratios, a table and a chart."""

from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from benchmarks.attention.cases import GOALS, Case
from benchmarks.attention.measure import OURS, OURS_FP8

TWO_CALLS = "two-calls"


def make_row(case: Case, results: dict[Case, dict[str, dict]], copy_bandwidth: float) -> dict:
    """`results` holds each contender's result for the case, and for its parts."""
    found = dict(results[case])
    parts = [_best(results.get(part, {}))[1] for part in case.parts]
    if parts and all(parts):
        found[TWO_CALLS] = {"us": sum(parts)}
    ours = found[OURS].get("us")
    peer, theirs = _best(found)
    row = {
        "key": case.key,
        "case": case.name,
        "kv_bytes": case.kv_bytes,
        "results": found,
        "best_peer": peer,
        "against_best_peer": _ratio(theirs, ours),
    }
    if case.key in ("decode_bandwidth", "wide_decode"):
        row["ratio"] = _ratio(1e6 * case.kv_bytes / copy_bandwidth, ours)
    elif case.key == "fp8":
        row["ratio"] = _ratio(ours, found[OURS_FP8].get("us"))
    elif case.key == "prefill":
        row["ratio"] = _ratio(_best(found, "flash-")[1], ours)
        row["against_cudnn"] = _ratio(_best(found, "cudnn-")[1], ours)
    else:
        row["ratio"] = row["against_best_peer"]
    return row


def summarize(rows: list[dict]) -> dict:
    def mean(key, field):
        values = [row[field] for row in rows if row["key"] == key and row[field]]
        return geometric_mean(values) if values else None

    return {
        "ratios": {key: mean(key, "ratio") for key in GOALS},
        "prefill_against_cudnn": mean("prefill", "against_cudnn"),
    }


def format_row(row: dict) -> str:
    ours = row["results"][OURS_FP8 if row["key"] == "fp8" else OURS]
    line = f"{row['key']:<17}{row['case']:<40}"
    if "error" in ours:
        return line + ours["error"]
    line += f"{ours['us']:9.1f} us  ratio {_number(row['ratio'])}"
    if row["best_peer"]:
        line += f"  {_number(row['against_best_peer'])}x {row['best_peer']}"
    return line


def not_checked(rows: list[dict], cases: int) -> list[str]:
    errors = defaultdict(list)
    for row in rows:
        for name, result in row["results"].items():
            if "error" in result:
                errors[name].append(result["error"])
    late = [f"{cases - len(rows)} of {cases} cases were not started"] if len(rows) < cases else []
    return late + [
        f"{name} missed {len(own)} of {len(rows)} cases, last with {own[-1]}"
        for name, own in errors.items()
    ]


def format_summary(report: dict) -> str:
    rows, lines = report["rows"], [*report["not_checked"]]
    lines += [
        f"{key:<17}{_number(ratio)}  (goal {GOALS[key]})" for key, ratio in report["ratios"].items()
    ]
    lines.append(f"prefill against cuDNN {_number(report['prefill_against_cudnn'])}")
    behind = [
        row["case"]
        for row in rows
        if row["key"] == "decode_bandwidth" and (row["against_best_peer"] or 1) < 1
    ]
    lines.append(f"long decodes behind the best peer: {', '.join(behind) or 'none'}")
    if rated := [row for row in rows if row["ratio"]]:
        lines.append(f"worst row: {format_row(min(rated, key=_share_of_goal))}")
    return "\n".join(lines)


def draw_chart(report: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for key in GOALS for row in report["rows"] if row["key"] == key and row["ratio"]]
    figure = Figure(figsize=(10, 1.5 + 0.27 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [f"{row['key']}: {row['case']}" for row in rows],
        [_share_of_goal(row) for row in rows],
        color=[f"C{list(GOALS).index(row['key'])}" for row in rows],
    )
    axes.bar_label(bars, [_number(row["ratio"]) for row in rows], padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set(xlabel="ratio as a share of its goal", title=f"GPU: {report['gpu']}")
    figure.savefig(path, dpi=100)


def _best(results: dict[str, dict], prefix: str = "") -> tuple[str | None, float | None]:
    times = [
        (name, result["us"])
        for name, result in results.items()
        if "us" in result and name.startswith(prefix) and name not in (OURS, OURS_FP8)
    ]
    return min(times, key=lambda entry: entry[1], default=(None, None))


def _ratio(a: float | None, b: float | None) -> float | None:
    return a / b if a and b else None


def _share_of_goal(row: dict) -> float:
    return row["ratio"] / GOALS[row["key"]]


def _number(value: float | None) -> str:
    return "   -" if value is None else f"{value:.2f}"
