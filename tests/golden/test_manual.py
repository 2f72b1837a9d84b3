"""The commands of docs/goldens.md run, and print what the page shows."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/goldens.md").read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.exhaustive
def test_the_page_goes_from_kernel_to_verdict(command):
    shutil.copytree(ROOT / "examples", "examples")
    printed = ""
    for language, text in BLOCKS:
        if language == "python":
            exec(text, {})
        elif language == "text":
            assert all(line in printed for line in text.splitlines() if "..." not in line), printed
        for line in text.splitlines() if language == "sh" else ():
            program, *words = shlex.split(line, comments=True)
            if program == "python":
                subprocess.run([sys.executable, *words], check=True)
            else:
                status, printed, errors = command(shlex.join(words))
                assert status == line.endswith("# exit status 1"), errors
    assert [language for language, _ in BLOCKS].count("text") == 2 and Path("report.html").exists()

    status, printed, _ = command("compare output/output.bin output/golden.bin")
    assert status == 1 and printed.startswith("FAIL") and "all lie in tile 7" in printed
    status, printed, _ = command("compare output/output.bin output/golden.bin --standard mixed --strict")
    assert status == 1 and printed.startswith("PASS") and "the mismatches fill tile 7" in printed
    assert command("compare . output --standard mixed")[:2] == (0, printed)
    Path("manifest.json").unlink()
    assert "--dtype" in command("compare output/golden.bin output/output.bin")[2]
    assert (
        "rows 28-31" in command("compare output/golden.bin output/output.bin --dtype fp16 --shape 96x1000")[1]
    )
