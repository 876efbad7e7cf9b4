"""Time knn_array and its peers in turns. Only the peers that need a second Python run elsewhere."""

import argparse
import functools
import importlib
import statistics
import time

from .interpreters import OLDER_PEERS, PeerError, Processes, add_peer_python, missing

HEADING = "| Job | knn_array, s | Fastest peer, s | Ratio |\n|---|---|---|---|"
# This pause lets the last contender's threads stop spinning.
PAUSE = 0.12


@functools.lru_cache(maxsize=1)
def runs_of(module, job):
    """Return what to time for each contender. A run imports its library when it is called."""
    return importlib.import_module(module).JOBS[job]()


def seconds_of(module, job, contender):
    run = runs_of(module, job)[contender]
    time.sleep(PAUSE)
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def in_turns(module, job, processes, repeats):
    """Return each contender's median seconds, and why any gave none.

    The first run warms up. A peer that is far behind the best is timed once more, or never again.
    """

    def timed(name):
        if name in OLDER_PEERS:
            return processes.call(name, seconds_of, module, job, name)
        return seconds_of(module, job, name)

    first, notes = {}, {}
    for name in runs_of(module, job):
        try:
            first[name] = timed(name)
            if first[name] < 5:  # Importing the library may have taken most of that.
                first[name] = timed(name)
        except (ImportError, PeerError) as error:
            if name == "knn_array":
                raise
            notes[name] = missing(error)
    best = min((seconds for name, seconds in first.items() if name != "knn_array"), default=0)
    close = [n for n in first if n == "knn_array" or first[n] < min(1.5 * best + 0.1, 5)]
    rounds = [{name: timed(name) for name in close} for _ in range(repeats)]
    medians = {name: statistics.median(times[name] for times in rounds) for name in close}
    return first | medians, notes


def row(job, seconds, notes):
    ours = seconds.pop("knn_array")
    peer = min(seconds, key=seconds.get, default=None)
    peers = [f"{peer} {seconds[peer]:.3g}"] if peer else []
    peers += [f"{name} {note}" for name, note in notes.items()]
    ratio = f"{seconds[peer] / ours:.1f}x" if peer else ""
    return f"| {job} | {ours:.3g} | {'; '.join(peers)} | {ratio} |"


def main(module, prepare=lambda job: None):
    """Race the JOBS of that module. `prepare(job)` runs first, in this process alone."""
    imported = importlib.import_module(module)
    parser = argparse.ArgumentParser(description=imported.__doc__)
    parser.add_argument("--only", default="")
    parser.add_argument("--repeats", type=int, default=5)
    add_peer_python(parser)
    options = parser.parse_args()
    print(HEADING)
    with Processes(options.peer_python) as processes:
        for job in (job for job in imported.JOBS if options.only in job):
            prepare(job)
            print(row(job, *in_turns(module, job, processes, options.repeats)), flush=True)
