"""A stored sweep resumes only under the same setup, so no renaming may change that digest."""

import contextlib
import sqlite3

import npujax
from tests.sweeps import kernels


def test_the_setup_of_a_sweep_is_pinned(tmp_path):
    program = npujax.parse(kernels.binary("add"))
    npujax.sweep(program, 1, seed=3, data="normal:1,2", max_elements=64, out=tmp_path)
    with contextlib.closing(sqlite3.connect(tmp_path / "progress.sqlite")) as stored:
        assert stored.execute("select setup from records").fetchall() == [("of 1037cd3210b09ed6",)]
