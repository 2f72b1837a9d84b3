"""Gives the benchmarks the files of examples/, some of which import each other."""

import runpy
import sys
from pathlib import Path
from typing import Any

EXAMPLES = Path(__file__).parents[1] / "examples"


def example(name: str, run_name: str | None = None) -> dict[str, Any]:
    """Run a file of examples/, and return the names that it defines."""
    sys.path.append(str(EXAMPLES))
    return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name=run_name)
