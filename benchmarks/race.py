"""python -m benchmarks.race: time knn_array and its peers side by side, and check the answers."""

import argparse
import json
import os
import platform
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from . import checking, jobs, report, worker
from .interpreters import PeerError, Processes, add_peer_python, missing

# A peer this many times slower than the best peer is timed only once.
HOPELESS = 2.0
# Lets the last contender's threads stop spinning.
PAUSE = 0.12


def race(job, processes, repeats, limit, peers):
    data, times, answers, notes = job.data(), {}, {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for field, array in data._asdict().items():
            np.save(Path(folder) / f"{field}.npy", array)
        for name in (
            "knn_array",
            *[peer for peer in job.peers if peers is None or peer in peers],
            *["earlier"] * bool(processes.earlier),
        ):
            try:
                if processes.call(name, worker.load, name, job._replace(data=None), Path(folder)):
                    best = min([t[0] for n, t in times.items() if n != "knn_array"], default=limit)
                    allowed = None if name in ("knn_array", "earlier") else min(limit, 4 * best + 2)
                    seconds, answers[name] = processes.call(name, worker.run, True, timeout=allowed)
                    times[name] = [seconds]
            except TimeoutError:
                notes[name] = f"over {allowed:.0f} s"
            except PeerError as error:
                if name == "knn_array":
                    raise
                notes[name] = missing(error)

    best = min([t[0] for name, t in times.items() if name != "knn_array"], default=0)
    running = [n for n, t in times.items() if n == "knn_array" or t[0] < HOPELESS * best + 0.3]
    for name in running:
        times[name] = []  # the first run was the warm-up
    for _ in range(repeats):  # in turns, so that a noisy spell touches everyone
        for name in running:
            time.sleep(PAUSE)
            if sum(times[name]) < limit / 4:
                times[name].append(processes.call(name, worker.run, False)[0])
    ours = answers["knn_array"]
    return {
        "job": job.name,
        "seconds": times,
        "notes": notes,
        "exact": bool(checking.matches_oracle(job, data, ours)),
        "agreement": {
            name: checking.agreement(job, ours, answer) for name, answer in answers.items()
        },
        "routes": {
            name: processes.call(name, worker.route)
            for name in times
            if name in ("knn_array", "earlier")
        },
        "megabytes": processes.call("knn_array", worker.peak_megabytes),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=["main"], help=f"of {', '.join(jobs.SUITES)}")
    parser.add_argument(
        "--only", nargs="*", default=[""], help="jobs with one of these in the name"
    )
    parser.add_argument("--peers", nargs="*", help="only these peers")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--limit", type=float, default=60, help="seconds allowed for a peer's run")
    parser.add_argument("--borrow", action="store_true", help="fit knn_array with copy=False")
    parser.add_argument("--earlier", help="a checkout of knn_array to race as one more peer")
    parser.add_argument("--json", type=Path, help="also save the results here")
    add_peer_python(parser)
    options = parser.parse_args()
    chosen = [
        (s, job)
        for s in options.suites
        for job in jobs.SUITES[s]
        if any(part in job.name for part in options.only)
    ]

    results = []
    print(f"{platform.machine()}, {os.cpu_count()} cores\n\n{report.HEADER}")
    with Processes(options.peer_python, options.earlier) as processes:
        for suite, planned in chosen:
            job = planned._replace(copy=planned.copy and not options.borrow)
            result = race(job, processes, options.repeats, options.limit, options.peers)
            results.append({"suite": suite, **result})
            print(report.row(results[-1]), flush=True)
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))
    return 0 if all(result["exact"] for result in results) else "knn_array gave a wrong answer"


if __name__ == "__main__":
    sys.exit(main())
