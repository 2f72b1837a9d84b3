"""`pytest --npujax`. pytest loads this wherever npujax is installed; without the flag it does nothing."""

import contextlib

import pytest

from npujax.compat import LAUNCH_OPTIONS, compiled_code
from npujax.diagnostics import Error


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("npujax")
    group.addoption("--npujax", action="store_true", help="run PyPTO Pro kernels on npujax, with no card")
    group.addoption("--npujax-check", action="store_true", help="as --npujax, and check every launch")
    group.addoption("--npujax-no-check", action="store_true", help="as --npujax, and check no launch")
    for name in LAUNCH_OPTIONS:
        flag = name.replace("_", "-")
        kind = str if name == "target" else int
        group.addoption(f"--npujax-{flag}", type=kind, help=f"as --{flag} of `npujax run`")


class CodeFreer:
    """A plugin that keeps a long run from piling up compiled code."""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and report.duration > compiled_code.QUICK_SECONDS:
            compiled_code.free_if_near_limit()


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Put the stand-ins in place this early, because a project's conftest.py may itself import torch_npu."""
    given = early_config.known_args_namespace
    if not (given.npujax or given.npujax_check or given.npujax_no_check):
        return
    if given.npujax_check and given.npujax_no_check:
        raise pytest.UsageError("give --npujax-check or --npujax-no-check, not both")
    check = None
    if given.npujax_check:
        check = True
    elif given.npujax_no_check:
        check = False
    from npujax.compat.stand_ins import stand_ins

    undo = contextlib.ExitStack()
    early_config.add_cleanup(undo.close)
    try:
        options = {name: getattr(given, f"npujax_{name}") for name in LAUNCH_OPTIONS}
        undo.enter_context(stand_ins(check=check, **options))
    except Error as problem:
        raise pytest.UsageError(str(problem)) from None
    early_config.pluginmanager.register(CodeFreer())
    early_config.addinivalue_line("markers", "soc(*names): the chips that a test is written for")
