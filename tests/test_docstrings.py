"""What help() shows."""

import doctest
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest

import knn_array as ka

ESTIMATORS = [name for name in ka.__all__ if inspect.isclass(getattr(ka, name))]


@pytest.mark.parametrize("name", [name for name in ka.__all__ if callable(getattr(ka, name))])
def test_each_public_name_has_an_example_that_runs(name):
    matplotlib.use("agg")
    text = inspect.getdoc(getattr(ka, name))
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > 1
    assert not failed


@pytest.mark.parametrize("name", ESTIMATORS)
def test_each_estimator_describes_its_parameters(name):
    kind = getattr(ka, name)
    assert all(f"\n{parameter} : default=" in kind.__doc__ for parameter in kind().get_params())


def test_a_type_checker_knows_the_signatures(tmp_path):
    pytest.importorskip("mypy")
    wrong = [f"ka.{name}(n_neighbours=5)" for name in ESTIMATORS]
    wrong += ["ka.KNeighborsClasifier", "ka.NearestNeighbors().kneighbors().index_of"]
    right = ["ka.KNeighborsClassifier(3, p=1).fit([[0]], [1]).kneighbors().indices"]
    (tmp_path / "use.py").write_text(
        "\n".join([*wrong, *right]).join(["import knn_array as ka\n", ""])
    )
    options = "--follow-imports=silent", "--no-site-packages", "--ignore-missing-imports"
    said = subprocess.run(
        [sys.executable, "-m", "mypy", *options, "use.py"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        env=os.environ | {"MYPYPATH": str(Path(ka.__file__).parents[1])},
    ).stdout
    assert sorted(map(int, re.findall(r"use.py:(\d+): error", said))) == [*range(2, 2 + len(wrong))]
