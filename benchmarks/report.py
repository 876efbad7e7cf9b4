"""python -m benchmarks.report RESULTS.json [CHART.png]: a race's results as a table and a chart."""

import json
import sys
from pathlib import Path
from statistics import median

HEADER = (
    "| Job | knn_array, s | Fastest peer, s | Ratio | Peer agrees | Peak MB |\n"
    "|---|---|---|---|---|---|"
)


def _timing(seconds):
    spread = (max(seconds) - min(seconds)) / median(seconds) / 2
    return f"{median(seconds):.3g} ±{spread:.0%}" if len(seconds) > 1 else f"{seconds[0]:.3g}"


def fastest_peer(result):
    peers = {name: median(t) for name, t in result["seconds"].items() if name != "knn_array"}
    return min(peers, key=peers.get, default=None)


def ratio(result):
    return median(result["seconds"][fastest_peer(result)]) / median(result["seconds"]["knn_array"])


def row(result):
    peer, seconds = fastest_peer(result), result["seconds"]
    cells = [result["job"], _timing(seconds["knn_array"]) + ("" if result["exact"] else " WRONG")]
    # A peer that was stopped is behind the fastest, but one that is missing might be ahead of it.
    notes = result["notes"].items()
    peers = [f"{name} {note}" for name, note in notes if not peer or note.startswith("missing")]
    if peer is None:
        cells += ["; ".join(peers) or "none", "", ""]
    else:
        cells.append("; ".join([f"{peer} {_timing(seconds[peer])}", *peers]))
        cells += [f"{ratio(result):.1f}x", f"{result['agreement'][peer]:.1%}"]
    return f"| {' | '.join(cells)} | {result['megabytes']:.0f} |"


def chart(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.26 * len(results) + 1), layout="constrained")
    axes, names = figure.subplots(), [result["job"] for result in results]
    bars = axes.barh(names, [ratio(result) for result in results], color="#56B4E9", log=True)
    axes.bar_label(bars, fmt="%.1fx", label_type="center")
    axes.set(xlabel="times as fast as the fastest peer", xlim=(1, None))
    axes.invert_yaxis()
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    stored = json.loads(Path(sys.argv[1]).read_text())
    print(HEADER, *map(row, stored), sep="\n")
    if len(sys.argv) > 2:
        chart([result for result in stored if result["suite"] in ("main", "varied")], sys.argv[2])
