"""python tests/mutations.py [WORD]: break each bound and horizon in a copy, and see a test fail."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Each file has its mutations: what is replaced, by what, and which tests should notice.
MUTATIONS = {
    "screens/bounds.py": [
        ("return coarse + self.fine", "return 0 * coarse + 0 * self.fine", "portable"),
        (
            "self.squares - self._slack(horizon))",
            "self.squares + self._slack(horizon))",
            "portable",
        ),
        ("(distance + share * self.residuals)", "distance", "gpu_screens"),
        ("return 2 + 1 / self.slack", "return 0.0", "gpu_screens"),
        ("(horizon + self.absolute) * self.relative", "horizon * (1 - 1e-6)", "gpu_screens"),
    ],
    "screens/portable.py": [
        ("xp.where(hits.alive, horizon, -xp.inf)", "horizon", "portable"),
        ("xp.where(hits.alive, horizon,", "xp.where(hits.alive, 1.1 * horizon,", "portable"),
    ],
    "screens/spaces.py": [
        ("(self.stretch * self.scale)", "self.scale", "top_k_of"),
        ("distances * (1 + rounding) + underflow", "distances * (1 - 1e-4)", "portable or tree"),
        ("+ (self.features + 8) * 2.0**-47", "- 1e-4", "portable"),
    ],
    "screens/projection.py": [
        ("growth = math.sqrt(1 + BALLAST)", "growth = 0.98", "projection"),
        ("(2.0 * self.error * lengths + 2.0**-40)", "(0 * lengths)", "projection or skipping"),
    ],
    "screens/integer/screen.py": [
        ("(self.unit * (1 - 1e-12))", "(self.unit * 1.05)", "integer_screens"),
    ],
    "screens/integer/pruning.py": [("unit * (1 + ROUNDING)", "unit * 0.9", "skipping")],
    "screens/integer/encoding.py": [
        ("v.sqrt(losses) * slack", "v.sqrt(losses) * 0.3", "integer_screens"),
        ("losses * slack +", "losses * 0.3 +", "gaps"),
    ],
    "screens/integer/layout.py": [("halves=2, limit=181", "halves=2, limit=260", "overflow")],
    "screens/integer/scanning.py": [
        ("(horizon + residual) * (1 + ROUNDING)", "horizon * (1 + ROUNDING)", "integer_screens"),
        ("horizon < EVERYTHING", "horizon <= EVERYTHING", "too_far"),
    ],
    "screens/integer/scoring.py": [("- lost * (1 + ROUNDING)", "- lost * 0.3", "integer_screens")],
    "screens/tree/kernels.py": [
        ("abs(points[u(query), j]) * 2.0**-22", "0.0", "tree"),
        ("limit) / relative - absolute", "limit) * 1.01", "tree"),
        ("v.where(low > high, either, both)", "both", "hard_data"),
    ],
    "screens/tree/uncompiled.py": [
        ("others * (1 - RELATIVE_ERROR) - slack", "others * 1.01", "hard_data")
    ],
    "screens/tree/counting.py": [("/ relative**2 - 2 * absolute", "* 1.01", "hard_data")],
    "screens/sparse/space.py": [("(1 - losses)", "(1 + 4 * losses)", "int16")],
    "screens/sparse/gower.py": [("-1.001 * self.error", "3 * self.error", "gower")],
    "screens/gpu/encoding.py": [
        ("-_cell_maxima(-base, cell)", "_cell_maxima(base, cell)", "gpu_screens"),
    ],
    "core/duplicates.py": [("(own[1:] == own[:-1])", "True", "copy_numbers")],
    "search/buckets.py": [("(starts + lengths >= stop)", "True", "hard_data")],
    "search/cascade.py": [
        ("screen.space.reach(needed, queries) <= horizon", "horizon == horizon", "hard_data"),
        ("reach <= horizon", "reach == reach", "hard_data"),
        ("proved &= needed < 1.0", "pass", "hard_data"),
    ],
}
TESTS = [
    f"tests/test_{name}.py"
    for name in ("screens", "routes", "contract", "extreme_shapes", "duplicates", "sparse", "gower")
]


def is_noticed(name, old, new, tests):
    with tempfile.TemporaryDirectory() as folder:
        for part in ("knn_array", "tests", "benchmarks"):
            shutil.copytree(ROOT / part, Path(folder, part))
        shutil.copy(ROOT / "pyproject.toml", folder)
        path = Path(folder, "knn_array", name)
        assert old in path.read_text(), f"{name} no longer has {old}"
        path.write_text(path.read_text().replace(old, new))
        backends = {"KNN_ARRAY_BACKENDS": "cupy" if "gpu" in tests else "numpy"}
        command = [sys.executable, "-m", "pytest", "-x", "-q", "-m", "", "-k", tests, *TESTS]
        done = subprocess.run(command, cwd=folder, env=os.environ | backends, capture_output=True)
        return done.returncode == 1 and b"\nFAILED" in done.stdout


if __name__ == "__main__":
    missed = 0
    for mutation in ((name, *it) for name, listed in MUTATIONS.items() for it in listed):
        # Those in GPU code need a GPU, real or simulated, so they run only when asked for.
        if sys.argv[1] in str(mutation) if sys.argv[1:] else "gpu" not in mutation[3]:
            missed += not (noticed := is_noticed(*mutation))
            print("noticed" if noticed else "MISSED ", *mutation[:3], sep=" | ", flush=True)
    sys.exit(bool(missed))
