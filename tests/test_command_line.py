"""python -m knn_array, the examples, and the code in the docs."""

import json
import re
import runpy
from pathlib import Path

import matplotlib
import numpy as np
import oracle
import pytest
from conftest import NO_GPU

from knn_array.__main__ import main
from knn_array.comparison import compare, made_up_job

ROOT = Path(__file__).parents[1]
matplotlib.use("Agg")


def test_a_shape_with_a_sweep(tmp_path, capsys):
    files = ["--json", str(tmp_path / "out.json"), "--plot", str(tmp_path / "out.png")]
    assert main(["--shape", "500", "8", "20", *files]) == 0
    cpu = json.loads((tmp_path / "out.json").read_text())[0]
    assert [point["batch"] for point in cpu["sweep"]] == [1, 4, 16, 20]
    assert cpu["accuracy"] > 0.5
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert ("No GPU" in capsys.readouterr().out) == bool(NO_GPU)


def test_the_users_own_files(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("X.npy", np.eye(4))
    np.save("y.npy", list("abcd"))
    np.save("truth.npy", list("abcz"))
    files = ["--references", "X.npy", "--labels", "y.npy", "--truth", "truth.npy", "-k", "1"]
    assert main([*files, "--queries", "X.npy"]) == 0
    assert "0.7500" in capsys.readouterr().out
    assert main(files) == 0  # no row may find itself
    assert " 0.0000 " in capsys.readouterr().out.partition("cpu ")[2].rpartition("direct")[0][-30:]


@pytest.mark.parametrize("flag", ["--json", "--plot", "--output"])
def test_an_input_is_never_overwritten(tmp_path, capsys, flag):
    np.save(path := tmp_path / "X.npy", np.eye(20))
    (link := tmp_path / "link.png").symlink_to(path)
    with pytest.raises(SystemExit, match="2"):
        main(["--references", str(path), flag, str(link)])
    assert "would overwrite --references" in capsys.readouterr().err
    np.testing.assert_array_equal(np.load(path), np.eye(20))


@pytest.mark.parametrize(
    "damage", [(b"(20, 20)", b"(20, 20("), (b"descr", b"d\0scr"), (b"(20", b"(99")]
)
def test_a_damaged_file_gives_one_line(tmp_path, capsys, damage):
    np.save(path := tmp_path / "X.npy", np.eye(20))
    path.write_bytes(path.read_bytes().replace(*damage))
    with pytest.raises(SystemExit, match="2"):
        main(["--references", str(path)])
    assert "numpy.save" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--references", __file__], "numpy.save"),
        (["--references", "none.npy"], "none.npy"),
        (["--shape", "5", "2", "2"], "exceeds"),
        (["--shape", "0", "2", "2"], "below 1"),
    ],
)
def test_bad_arguments_give_one_line(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("names", [[3, 5, 7], ["cat", "dog", "owl"]])
def test_predictions_are_saved(tmp_path, rng, names):
    arrays = {"references": rng.random((50, 3)), "queries": rng.random((9, 3))}
    arrays["labels"] = rng.choice(names, 50)
    arguments = ["-k", "1", "--output", str(tmp_path / "predicted")]
    for name, array in arrays.items():
        np.save(tmp_path / name, array)
        arguments += [f"--{name}", str(tmp_path / f"{name}.npy")]
    assert main(arguments) == 0
    nearest = oracle.kneighbors(arrays["references"], arrays["queries"], 1)[1][:, 0]
    np.testing.assert_array_equal(np.load(tmp_path / "predicted"), arrays["labels"][nearest])


def test_devices_are_compared(away):
    results, _ = compare(made_up_job(300, 4, 9), ["cpu", away.device], sweep=False)
    assert [result["identical"] for result in results] == [None, True]


@pytest.mark.parametrize("name", ["choose_k", "embeddings", "text"])
def test_examples(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert float(re.search(r"accuracy (\S+)", capsys.readouterr().out)[1]) > 0.8


@pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").exists(), reason="needs dataset-fashion-mnist"
)
def test_the_fashion_mnist_figures(warm, capsys):
    runpy.run_path(str(ROOT / "examples" / "fashion_mnist.py"), run_name="__main__")
    euclidean, manhattan = map(float, re.findall(r"accuracy (\S+)", capsys.readouterr().out))
    assert euclidean == 0.8535
    assert manhattan >= 0.854


def code_in(page, library=None):
    """Return a page's code. A block that imports an optional library is there only if named."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    left_out = {"import cupy", "import umap"} - {f"import {library}"}
    code = "\n".join(it for it in blocks if not any(line in it for line in left_out))
    assert f"import {library or 'knn_array'}" in code
    return code


@pytest.mark.parametrize(
    "page", ["README.md", "docs/api.md", "docs/recipes.md", "docs/migrating.md"]
)
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code_in(page), {})


@pytest.mark.thorough
def test_the_recipe_for_umap_runs():
    pytest.importorskip("umap")
    exec(code_in("docs/recipes.md", "umap"), {})


def test_the_readmes_call_on_a_gpu_runs(cuda):
    exec(code_in("README.md", "cupy"), {})
