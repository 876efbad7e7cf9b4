"""What help() shows."""

import doctest
import inspect

import matplotlib
import pytest

import knn_array as ka


@pytest.mark.parametrize("name", ka.__all__)
def test_each_public_name_has_an_example_that_runs(name):
    matplotlib.use("agg")
    text = inspect.getdoc(getattr(ka, name))
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > 1
    assert not failed


@pytest.mark.parametrize("name", [name for name in ka.__all__ if name[0].isupper()])
def test_each_estimator_describes_its_parameters(name):
    kind = getattr(ka, name)
    assert all(f"\n{parameter} : default=" in kind.__doc__ for parameter in kind().get_params())
