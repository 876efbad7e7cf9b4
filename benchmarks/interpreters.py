"""Run contenders in processes of their own, some of them under a second Python.

The benchmarks' modules are imported there too. So they keep to Python 3.13, and import knn_array
only in functions that the peers never call.
"""

import concurrent.futures
import os
import pickle
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
# These peers have no build for the Python that knn_array needs.
OLDER_PEERS = ("intelex", "pykdtree", "sp-matmul-rs")


class PeerError(Exception):
    """A contender raised an error, or its process ended."""


def add_peer_python(parser):
    parser.add_argument(
        "--peer-python",
        default=sys.executable,
        help=f"the interpreter that has {', '.join(OLDER_PEERS)}; see docs/benchmarks.md",
    )


def missing(error):
    """Say why a peer gave no time, in words that fit a cell of a table."""
    return f"missing: {str(error).partition('\n')[0]:.70}".replace("|", "/")


class Processes:
    """One process for each contender, kept between jobs. `earlier` is another checkout."""

    def __init__(self, peer_python, earlier=None):
        self.peer_python = peer_python
        self.earlier = earlier
        self.running = {}
        self.reader = concurrent.futures.ThreadPoolExecutor(1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for contender in list(self.running):
            self.stop(contender)

    def _start(self, contender):
        python = self.peer_python if contender in OLDER_PEERS else sys.executable
        checkout = self.earlier if contender == "earlier" else ROOT
        # An earlier checkout has benchmarks of its own, so this package is imported first.
        code = (
            f"import sys; sys.path.insert(0, {str(ROOT)!r}); import {__name__} as it; "
            f"sys.path.insert(0, {str(checkout)!r}); it.serve()"
        )
        return subprocess.Popen([python, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def stop(self, contender):
        with self.running.pop(contender) as process:
            process.kill()

    def call(self, contender, function, *arguments, timeout=None):
        """Return function(*arguments) from the contender's process, or stop it after `timeout`."""
        if contender not in self.running:
            self.running[contender] = self._start(contender)
        process = self.running[contender]
        os.write(process.stdin.fileno(), pickle.dumps((function, arguments)))
        try:
            error, result = self.reader.submit(pickle.load, process.stdout).result(timeout)
        except TimeoutError:
            self.stop(contender)
            raise
        except EOFError:
            self.stop(contender)
            raise PeerError("its process ended") from None
        if error:
            raise PeerError(error)
        return result


def serve():
    """Answer the calls of `Processes`. Whatever a library prints goes to the standard error."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = None, function(*arguments)
        except Exception as error:
            answer = f"{type(error).__name__}: {error}", None
        pickle.dump(answer, answers)
        answers.flush()
