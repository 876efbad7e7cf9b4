"""python -m benchmarks.gpu: on a GPU machine, test and then race, offline, within eight minutes.

With --rehearse the same stages run on the CPU, on small jobs. That is no GPU result.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
PEERS = ("pytorch", "flashlib", "cuml", "faiss")


def stages(rehearse):
    """(name, seconds allowed, arguments to Python, environment). The limits add up to 460."""
    backend = "strict" if rehearse else "cupy"
    tests = ["-m", "pytest", "-q", "--tb=short", "-k", backend, "-n", str(min(12, os.cpu_count()))]
    asked = {"KNN_ARRAY_BACKENDS": backend}  # so that a missing GPU fails, and does not skip
    yield "conformance", 190, tests, asked
    yield (
        "conformance under TF32",
        50,
        [*tests, "tests/test_hard_cases.py"],
        asked | {"CUPY_TF32": "1"},
    )
    for name, limit in (("knn_array", 50), ("portable", 35), *((peer, 33) for peer in PEERS)):
        yield (
            f"race: {name}",
            limit,
            ["-m", "benchmarks.gpu_race", name, *["--rehearse"] * rehearse],
            {},
        )


def run(limit, arguments, environment):
    command = [sys.executable, "-u", *arguments]
    with subprocess.Popen(
        command, cwd=ROOT, env=os.environ | environment, start_new_session=True
    ) as stage:
        try:
            return "passed" if stage.wait(limit) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            return "FAILED: out of time"
        finally:
            if stage.poll() is None:
                os.killpg(stage.pid, signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    outcomes = []
    for name, *stage in stages(parser.parse_args().rehearse):
        print(f"\n== {name}", flush=True)
        started = time.perf_counter()
        outcomes.append(f"{name}: {run(*stage)} ({time.perf_counter() - started:.0f} s)")
    print("", *outcomes, sep="\n")
    return int(any("FAILED" in outcome for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
