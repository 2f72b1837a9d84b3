import shlex
import sys

import pytest

from npujax.cli import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run an npujax command line in an empty folder. Gives status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["npujax", *shlex.split(line)])
        with pytest.raises(SystemExit) as finished:
            main()
        return finished.value.code, *capsys.readouterr()

    return run
