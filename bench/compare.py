#!/usr/bin/env python3
"""Joins the JSON lines of wick-bench and peers.py, and prints wick's gain over the best peer as Markdown tables.

 e.g.: wick-bench --predict > wick.jsonl; compare.py wick.jsonl bench/peer_figures.jsonl --chart gains.svg

Of several figures for one case and program, the last counts. A case that only one side has is left out.
"""

import argparse
import json
import math
import statistics
import sys
from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

TASKS = {"step": "Training step", "one": "Prediction of one sample", "batch": "Prediction of a training batch"}
OURS = "wick"

# The chart's measures, in pixels.
WIDTH, LABELS, RIGHT_MARGIN, ROW, BAR = 640, 130, 60, 20, 14
INK, GRID, FASTER, SLOWER = "#222", "#ddd", "#2b6cb0", "#c05621"


class Case(NamedTuple):
    task: str
    precision: str
    workload: str


class Row(NamedTuple):
    workload: str
    ours: float
    peer: str
    theirs: float

    @property
    def gain(self) -> float:
        return self.theirs / self.ours


Tables = dict[str, list[Row]]  # by title


def figures(line: dict[str, Any]) -> Iterator[tuple[Case, float]]:
    """peers.py gives a prediction's time in the place of a step's."""
    times = {line.get("predict") or "step": line.get("us_per_step"), **line.get("us_per_prediction", {})}
    for task, time in times.items():
        if task in TASKS and time:
            yield Case(task, line["precision"], line["workload"]), time


def read_lines(paths: Iterable[Path]) -> Iterator[dict[str, Any]]:
    for path in paths:
        for number, text in enumerate(path.read_text().splitlines(), 1):
            try:
                line = json.loads(text) if text.strip() else None
            except json.JSONDecodeError as error:
                sys.exit(f"{path}:{number}: {error.msg}")
            if isinstance(line, dict) and {"workload", "peer", "precision"} <= line.keys():
                yield line
            elif line is not None:
                sys.exit(f"{path}:{number}: expected an object with a workload, a peer and a precision")


def join(lines: Iterable[dict[str, Any]]) -> Tables:
    times: dict[Case, dict[str, float]] = {}
    for line in lines:
        for case, time in figures(line):
            times.setdefault(case, {})[line["peer"]] = time
    tables: Tables = {}
    for case in sorted(times, key=lambda case: (list(TASKS).index(case.task), case.precision)):
        peers = [(time, peer) for peer, time in times[case].items() if peer != OURS]
        if peers and OURS in times[case]:
            theirs, peer = min(peers)
            row = Row(case.workload, times[case][OURS], peer, theirs)
            tables.setdefault(f"{TASKS[case.task]}, {case.precision}", []).append(row)
    return tables


def mean_gain(rows: Iterable[Row]) -> float:
    return statistics.geometric_mean(row.gain for row in rows)


def times_as_fast(gain: float) -> str:
    return f"{gain:.2f}\N{MULTIPLICATION SIGN}"


def microseconds(time: float) -> str:
    return f"{time:.1f}" if time < 100 else f"{time:,.0f}"


def markdown(tables: Tables) -> Iterator[str]:
    for title, rows in tables.items():
        yield f"| {title} | wick | Best peer | Which | Gain |\n|---|---|---|---|---|"
        for row in rows:
            cells = (microseconds(row.ours), microseconds(row.theirs), row.peer, times_as_fast(row.gain))
            yield f"| `{row.workload}` | {' | '.join(cells)} |"
        yield f"| geometric mean | | | | **{times_as_fast(mean_gain(rows))}** |\n"
    predictions = [row for title, rows in tables.items() if not title.startswith(TASKS["step"]) for row in rows]
    yield "Times are in microseconds."
    if predictions:
        yield f"The geometric mean over all predictions is {times_as_fast(mean_gain(predictions))}."


def label(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(text)}</text>'


def chart(tables: Tables) -> str:
    """All tables share one scale, on which the darker line marks the peer."""
    largest = math.ceil(max(row.gain for rows in tables.values() for row in rows))
    unit, spacing = (WIDTH - LABELS - RIGHT_MARGIN) / largest, math.ceil(largest / 10)
    parts, top = [], 0
    for title, rows in tables.items():
        heading = f"{title}: {times_as_fast(mean_gain(rows))} as fast as the best peer, by geometric mean"
        parts.append(label(10, top + ROW, heading, 'font-weight="bold"'))
        top += ROW + ROW // 2
        bottom = top + ROW * len(rows)
        for tick in sorted({1, *range(0, largest + 1, spacing)}):
            x = LABELS + tick * unit
            parts.append(f'<path d="M{x:.1f} {top}V{bottom}" stroke="{INK if tick == 1 else GRID}"/>')
            parts.append(label(x, bottom + BAR, str(tick), 'text-anchor="middle"'))
        for y, row in zip(range(top, bottom, ROW), rows, strict=True):
            size = f'y="{y + (ROW - BAR) // 2}" width="{row.gain * unit:.1f}" height="{BAR}"'
            parts.append(f'<rect x="{LABELS}" {size} fill="{FASTER if row.gain >= 1 else SLOWER}"/>')
            parts.append(label(LABELS - 8, y + BAR, row.workload, 'text-anchor="end"'))
            parts.append(label(LABELS + max(row.gain, 1) * unit + 5, y + BAR, times_as_fast(row.gain)))
        top = bottom + ROW + ROW // 2
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{top}" viewBox="0 0 {WIDTH} {top}"'
    opening = f'<svg {frame} font-family="sans-serif" font-size="12" fill="{INK}">'
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+", help="JSON lines, whose order is that of the rows")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="also draw the gains as bars")
    args = parser.parse_args()
    try:
        tables = join(read_lines(args.files))
        if not tables:
            sys.exit("no case has a figure from both wick and a peer")
        if args.chart:
            args.chart.write_text(chart(tables), encoding="utf-8")
    except OSError as error:
        sys.exit(str(error))
    print(*markdown(tables), sep="\n")


if __name__ == "__main__":
    main()
