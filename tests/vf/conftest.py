from tests.simt.conftest import engine, programs  # noqa: F401
