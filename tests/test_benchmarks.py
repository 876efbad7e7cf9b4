"""The benchmarks race a peer in a second interpreter, and never drop one in silence."""

import sys
import time

import pytest

from benchmarks import jobs, race, report, turns
from benchmarks.interpreters import PeerError, Processes

JOB = jobs.Job("small", jobs.gaussian(300, 3, 20), 3, ("SciPy", "pykdtree"), algorithm="portable")
JOBS = {"small": lambda: {"knn_array": int, "own": int, "FAISS": lambda: __import__("absent")}}


def python_with_pykdtree(folder, source):
    """Return an interpreter that alone finds a stand-in for pykdtree."""
    (folder / "pykdtree").mkdir()
    (folder / "pykdtree/__init__.py").touch()
    (folder / "pykdtree/kdtree.py").write_text(source)
    python = folder / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{folder}" exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    return python


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script")
@pytest.mark.parametrize("works", [True, False])
def test_a_peer_runs_in_the_second_interpreter_or_is_listed(tmp_path, works):
    source = "print('noise')\nfrom scipy.spatial import KDTree" if works else "import absent"
    with Processes(python_with_pykdtree(tmp_path, source)) as processes:
        result = race.race(JOB, processes, repeats=1, limit=60, peers=None)
    assert result["exact"]
    assert result["agreement"].get("pykdtree") == (1.0 if works else None)
    assert ("pykdtree missing: ModuleNotFoundError" in report.row(result)) != works


def test_a_peer_that_hangs_or_dies_is_replaced():
    with Processes(sys.executable) as processes:
        with pytest.raises(TimeoutError):
            processes.call("SciPy", time.sleep, 60, timeout=0.1)
        with pytest.raises(PeerError, match="ended"):
            processes.call("SciPy", sys.exit)
        assert processes.call("SciPy", abs, -3) == 3


def test_turns_list_a_missing_peer(monkeypatch):
    monkeypatch.setattr(turns, "PAUSE", 0)
    row = turns.row("small", *turns.in_turns(__name__, "small", None, repeats=1))
    assert "| own " in row
    assert "FAISS missing: No module named 'absent'" in row
