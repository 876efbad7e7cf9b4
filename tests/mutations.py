"""python tests/mutations.py [WORD]: break each bound and horizon in a copy, and see a test fail."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
INTEGER, TREE = "screens/integer/kernels", "screens/tree/kernels/search.py"
# The file, what is replaced, by what, and which tests should notice.
MUTATIONS = [
    (
        "screens/bounds.py",
        "return coarse + self.fine",
        "return 0 * coarse + 0 * self.fine",
        "portable",
    ),
    (
        "screens/bounds.py",
        "(self.squares - self._slack(horizon))",
        "(self.squares + self._slack(horizon))",
        "portable",
    ),
    ("screens/portable/groups.py", "xp.where(hits.alive, horizon, -xp.inf)", "horizon", "portable"),
    (
        "screens/portable/groups.py",
        "xp.where(hits.alive, horizon, -xp.inf)",
        "xp.where(hits.alive, 1.1 * horizon, -xp.inf)",
        "portable",
    ),
    ("screens/spaces.py", "(self.stretch * self.scale)", "self.scale", "top_k_of"),
    (
        "screens/spaces.py",
        "distances * (1 + rounding) + underflow",
        "distances * (1 - 1e-4)",
        "portable or tree",
    ),
    ("screens/spaces.py", "+ (self.features + 8) * 2.0**-47", "- 1e-4", "portable"),
    (
        "screens/spaces.py",
        "self.place.xp.minimum(floors, UNCLIPPED)",
        "floors",
        "voters or hard_data",
    ),
    ("screens/spaces.py", "* (1 - 1e-6) - 4 * underflow", "* 1.01", "voters"),
    ("screens/projection.py", "growth = math.sqrt(1 + BALLAST)", "growth = 0.98", "projection"),
    (
        "screens/projection.py",
        "(2.0 * self.error * lengths + 2.0**-40) * self.scale",
        "0 * lengths",
        "projection or skipping",
    ),
    (
        "screens/integer/screen.py",
        "(self.unit * (1 - 1e-12))",
        "(self.unit * 1.05)",
        "integer_screens",
    ),
    ("screens/integer/screen.py", "PROVEN_CAUTION = 1.01", "PROVEN_CAUTION = 0.3", "bracket"),
    ("screens/integer/guide.py", "unit * (1 + ROUNDING)", "unit * 0.9", "skipping"),
    (
        f"{INTEGER}/encoding.py",
        "residual = v.sqrt(losses) * slack",
        "residual = v.sqrt(losses) * 0.3",
        "integer_screens",
    ),
    (f"{INTEGER}/encoding.py", "losses * slack +", "losses * 0.3 +", "gaps"),
    (f"{INTEGER}/layout.py", "halves=2, limit=181", "halves=2, limit=260", "overflow"),
    (
        f"{INTEGER}/horizons.py",
        "(horizon + residual) * (1 + ROUNDING)",
        "horizon * (1 + ROUNDING)",
        "integer_screens",
    ),
    (f"{INTEGER}/scoring.py", "- lost * (1 + ROUNDING)", "- lost * 0.3", "integer_screens"),
    (f"{INTEGER}/guide.py", "horizon < EVERYTHING", "horizon <= EVERYTHING", "too_far"),
    (
        f"{INTEGER}/pairing.py",
        "turned[0, REACH] = stats[RESIDUAL, own]",
        "turned[0, REACH] = -stats[RESIDUAL, own]",
        "many_blocks",
    ),
    ("search/route.py", "all(HOST.map_blocks(same, *queries.shape))", "True", "only_begin"),
    ("search/index.py", "not plan.offer.checks", "False", "bad_references"),
    (TREE, "abs(points[u(query), j]) * 2.0**-22", "0.0", "tree"),
    (
        TREE,
        "_length(rounding, limit) / relative - absolute",
        "_length(rounding, limit) * 1.01",
        "tree",
    ),
    (TREE, "(edge + rounding.absolute) * rounding.relative", "edge", "bracket"),
    (
        "search/cascade.py",
        "space.reach(found.distances[:, -1], queries) <= horizon",
        "horizon == horizon",
        "hard_data",
    ),
    ("search/cascade.py", "reach <= horizon", "reach == reach", "hard_data"),
    (
        "search/membership.py",
        "~(space.reach(last, queries) <= horizon)",
        "(last < 0)",
        "voters or hard_data",
    ),
    # These need a GPU, real or simulated.
    ("screens/bounds.py", "(distance + share * self.residuals)", "distance", "gpu_screens"),
    ("screens/bounds.py", "return 2 + 1 / self.slack", "return 0.0", "gpu_screens"),
    (
        "screens/tensor/encoding.py",
        "-_cell_maxima(-base, cell)",
        "_cell_maxima(base, cell)",
        "gpu_screens",
    ),
    (
        "screens/bounds.py",
        "(horizon + self.absolute) * self.relative",
        "horizon * (1 - 1e-6)",
        "gpu_screens",
    ),
]
TESTS = [
    f"tests/test_{name}.py"
    for name in ("screens", "short_cuts", "routes", "contract", "pairing", "few_queries")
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
    for mutation in MUTATIONS:
        if sys.argv[1] in str(mutation) if sys.argv[1:] else "gpu" not in mutation[3]:
            missed += not (noticed := is_noticed(*mutation))
            print("noticed" if noticed else "MISSED ", *mutation[:3], sep=" | ", flush=True)
    sys.exit(bool(missed))
