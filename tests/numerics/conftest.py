import warnings

import pytest

from npujax import KernelWarning


@pytest.fixture(autouse=True)
def _quiet():
    """Unfilled inits are among the inputs here on purpose."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", KernelWarning)
        yield
