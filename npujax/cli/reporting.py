"""Prints findings, and turns them into the exit status."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from npujax.diagnostics import WRONG_CALL, Diagnostic

FINE, FAULT, WRONG = 0, 1, 2


def exit_status(found: Sequence[Diagnostic], *, strict: bool = False) -> int:
    errors = {finding.code for finding in found if finding.severity == "error"}
    return WRONG if errors & WRONG_CALL else FAULT if errors or (strict and found) else FINE


def print_findings(found: Sequence[Diagnostic]) -> None:
    for finding in found:
        print(finding, file=sys.stderr)


def print_json(facts: Any) -> None:
    print(json.dumps(facts, indent=2, ensure_ascii=False))
