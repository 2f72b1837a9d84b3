"""Reads every module of the corpus, prints it, reads that back, and hands it to the vendor's compiler.

python -m bench.conformance.printing
"""

import npujax
from npujax.graph.mlir.printer import to_mlir
from npujax.graph.mlir.reader import read_module
from tests import corpus, vendor
from tests.graph.equality import reads_back


def miss(path, entry):
    """Why this entry does not survive, or None."""
    try:
        module = read_module(path.read_text(encoding="utf-8"), path.name, entry)
        if not reads_back(module):
            return "reads back as another graph"
    except npujax.Error as problem:
        return str(problem).splitlines()[0]
    finished = vendor.run("opt", to_mlir(module))
    return f"the compiler refuses it: {finished.stderr[:200]}" if finished.returncode else None


def main():
    cases = {path: case for folder in corpus.FOLDERS for path, case in corpus.cases(folder).items()}
    missed = set()
    for path, case in cases.items():
        for entry in case["entries"]:
            if cause := miss(path, entry):
                missed.add(path)
                print(f"{path.name} @{entry}: {cause}")
    print(f"{len(cases) - len(missed)} of {len(cases)} modules are accepted and read back equal")


if __name__ == "__main__":
    main()
