"""Each example matches NumPy and checks clean, and none of its syncs, atomics and guards can go unnoticed."""

import ast
import copy
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import npujax
from npujax.runtime.kernels.launch import Launch
from tests.simt.build import cell

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))
EXAMPLES = [path for path in EXAMPLES if "@pl.jit" in path.read_text()]
EXAMPLES = [path for path in EXAMPLES if "attention" not in path.stem]  # see tests/cube/test_attention.py


def launches_of(path):
    """Runs the example, and gives each launch's kernel, blocks and arguments."""
    seen, launch = [], Launch.__call__

    def recorded(self, *arguments):
        name = self.function.variant.definition.source.name
        seen.append((name, self.function.options.blocks, copy.deepcopy(arguments)))
        launch(self, *arguments)

    with mock.patch.object(Launch, "__call__", recorded):
        cell(path.read_text(), __name__=__name__)["main"]()
    return seen


class Mutator(ast.NodeTransformer):
    """Numbers what can be removed, and removes number `n` when a run-time switch is `n`.

    So one compilation serves all the mutants of a kernel. The switch is a first parameter of each function.
    """

    def __init__(self, tree):
        self.removable = []
        self.functions = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)} - {
            "main",
            "hand_over",
        }

    def _switch(self, node):
        self.removable.append(ast.unparse(node))
        return f"(mutant == {len(self.removable)})"

    def visit_FunctionDef(self, node):
        if node.name in self.functions:
            self.generic_visit(node)
            node.args.args.insert(0, ast.arg("mutant", ast.parse("pl.DT_INT32").body[0].value))
        return node

    def generic_visit(self, node):
        super().generic_visit(node)
        body = getattr(node, "body", None)
        for number, statement in enumerate(body if isinstance(body, list) else ()):
            text = ast.unparse(statement)
            if text.startswith(("pl.system.sync_src", "pl.system.bar_", "pl.simt.syncthreads", "hand_over")):
                switch = self._switch(statement)
            if text.startswith(
                ("pl.system.", "pl.simt.syncthreads", "hand_over")
            ):  # a sync_dst goes with its sync_src
                body[number] = ast.parse(f"if not {switch}: {text}").body[0]
            elif text.startswith("pl.set_validshape"):
                body[number] = ast.parse(f"if not {self._switch(statement)}: {text}").body[0]
            elif text.startswith("pl.simt.atomic_add"):
                target, value = map(ast.unparse, statement.value.args)
                body[number] = ast.parse(
                    f"if {self._switch(statement)}: {target} += {value}\nelse: {text}"
                ).body[0]
            elif text.startswith("owner = pl.simt.atomic_cas"):
                target, compare, value = map(ast.unparse, statement.value.args)
                plain = f"owner = {target}\n    if owner == {compare}: {target} = {value}"
                body[number] = ast.parse(f"if {self._switch(statement)}:\n    {plain}\nelse: {text}").body[0]
        return node

    def _guard(self, node):
        self.generic_visit(node)
        if isinstance(node, ast.If) and node.orelse:  # a choice of two legal things is no guard
            return node
        if isinstance(node.test, ast.Compare | ast.BoolOp) and " in " not in (test := ast.unparse(node.test)):
            leaves = isinstance(node, ast.If) and ast.unparse(node.body) == "return"
            node.test = (
                ast.parse(f"({test}) {'and not' if leaves else 'or'} {self._switch(node.test)}").body[0].value
            )
        return node

    visit_If = visit_IfExp = _guard

    def visit_Call(self, node):
        self.generic_visit(node)
        if ast.unparse(node.func).partition("[")[0] in self.functions:
            node.args.insert(0, ast.Name("mutant"))
        return node


@pytest.mark.filterwarnings("error::npujax.KernelWarning")
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
@pytest.mark.sampled(2)
def test_example_matches_numpy_and_only_its_mutants_are_reported(path):
    launches = launches_of(path)
    tree = ast.parse(path.read_text())
    mutator = Mutator(tree)
    tree.body = [mutator.visit(node) if isinstance(node, ast.FunctionDef) else node for node in tree.body]
    mutants = cell(ast.unparse(tree), __name__=__name__)
    caught = set()
    for name, blocks, arguments in launches:
        assert npujax.check(mutants[name][blocks], 0, *arguments) == []
        for number in range(1, len(mutator.removable) + 1):
            caught |= {number} if npujax.check(mutants[name][blocks], number, *arguments) else set()
    assert [text for number, text in enumerate(mutator.removable, 1) if number not in caught] == []


@pytest.mark.parametrize("name", ["tiled_add", "mixed_pipeline"])
def test_the_examples_need_their_auto_mutex(name):
    text = (EXAMPLES[0].parent / f"{name}.py").read_text().replace("@pl.jit", "@pl.jit(auto_mutex=False)")
    names = cell(text)
    kernel = names.get("with_auto_mutex") or names[name]
    arguments = (
        [np.ones((20, 9), np.float32) for _ in range(3)]
        if name == "tiled_add"
        else [np.ones(n, np.float32) for n in (1500, 16, 1500)]
    )
    assert "missing-sync" in {found.code for found in npujax.check(kernel, *arguments)}
