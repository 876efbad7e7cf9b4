"""python -m benchmarks.gpu: on a GPU machine, test and then race, offline, within ten minutes.

With --rehearse the same stages run on a simulated GPU, on small jobs. That gives no time.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
SIMULATOR = ROOT.parent / "shared" / "simgpu"
# Each contender of the race may take this many seconds.
CONTENDERS = {
    "knn_array": 40,
    "pytorch": 45,
    "pytorch-float16": 30,
    "flashlib": 25,
    "cuml": 25,
    "faiss": 25,
}
REHEARSAL_SLOWDOWN = 10


def stages(rehearse):
    """Yield each stage's name, limit in seconds, arguments to Python, and environment."""
    tests = ["-m", "pytest", "-q", "--tb=short", "-k", "cupy"]
    shared = [*tests, "-m", "not alone and not thorough", "-n", str(min(12, os.cpu_count()))]
    asked = {"KNN_ARRAY_BACKENDS": "cupy"}  # so that a missing GPU fails, and does not skip
    yield "conformance", 160, shared, asked
    yield "a small device", 30, [*tests, "-m", "alone"], asked
    yield "under TF32", 30, [*shared, "tests/test_hard_cases.py"], asked | {"CUPY_TF32": "1"}
    flags = ["--rehearse"] if rehearse else []
    yield "kernels", 80, ["-m", "benchmarks.gpu_kernels", *flags], {}
    yield "tile shapes", 60, ["-m", "benchmarks.gpu_kernels", "--tiles", *flags], {}
    for name, limit in CONTENDERS.items():
        yield f"race: {name}", limit, ["-m", "benchmarks.gpu_race", name, *flags], {}
    yield "the CPU's threads", 45, ["-m", "benchmarks.threads"], {}


def run(limit, arguments, environment, rehearse):
    command = [sys.executable, "-u", *arguments]
    if rehearse:
        command, limit = [SIMULATOR / "run", sys.prefix, *command], REHEARSAL_SLOWDOWN * limit
        environment = environment | {"SIMGPU_CHECK": "1"}  # a test makes a fault on purpose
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
    outcomes, rehearse = [], parser.parse_args().rehearse
    if rehearse and not SIMULATOR.is_dir():
        parser.error(f"--rehearse needs the simulated GPU, and there is no {SIMULATOR}")
    for name, *stage in stages(rehearse):
        print(f"\n== {name}", flush=True)
        started = time.perf_counter()
        outcomes.append(f"{name}: {run(*stage, rehearse)} ({time.perf_counter() - started:.0f} s)")
    print("", *outcomes, sep="\n")
    return int(any("FAILED" in outcome for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
