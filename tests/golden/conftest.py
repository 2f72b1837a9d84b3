import shlex

import pytest


@pytest.fixture
def command(command):
    """It takes a whole line here."""
    return lambda line: command(*shlex.split(line))
