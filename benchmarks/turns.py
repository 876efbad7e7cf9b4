"""Time knn_array and its peers in turns, in one process."""

import statistics
import time

HEADING = "| Job | knn_array, s | Fastest peer, s | Ratio |\n|---|---|---|---|"


def in_turns(runs, repeats):
    """Median seconds. A peer far behind the best is timed once."""

    def timed(run):
        time.sleep(0.12)  # lets the last one's threads stop spinning
        started = time.perf_counter()
        run()
        return time.perf_counter() - started

    first = {name: timed(run) for name, run in runs.items()}
    best = min(seconds for name, seconds in first.items() if name != "knn_array")
    close = [n for n in runs if n == "knn_array" or first[n] < min(1.5 * best + 0.1, 5)]
    rounds = [{name: timed(runs[name]) for name in close} for _ in range(repeats)]
    return first | {name: statistics.median(times[name] for times in rounds) for name in close}


def report(name, seconds):
    ours = seconds.pop("knn_array")
    peer = min(seconds, key=seconds.get)
    print(
        f"| {name} | {ours:.3g} | {peer} {seconds[peer]:.3g} | {seconds[peer] / ours:.1f}x |",
        flush=True,
    )
