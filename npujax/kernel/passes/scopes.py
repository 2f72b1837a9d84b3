"""Removes the scopes that no jump cuts short, which is what most inlined functions leave behind.

    r = 0                       t = a * b
    scope:                      r = t
        t = a * b
        r <- t
        exit

The result of such a function is then defined once, so later passes can follow it.
"""

from __future__ import annotations

import dataclasses
from collections import Counter

from npujax.kernel import ir


def without_plain_scopes(module: ir.Module) -> ir.Module:
    spliced = ir.rewritten(module.body, _spliced)
    definitions = Counter(variable for statement in ir.walk(spliced) for variable in statement.results())
    return dataclasses.replace(module, body=_defined_once(spliced, definitions))


def _spliced(statement: ir.Statement) -> ir.Body:
    if not isinstance(statement, ir.Scope):
        return (statement,)
    body = statement.body
    if body and isinstance(body[-1], ir.Exit) and body[-1].label is statement.label:
        body = body[:-1]
    return (statement,) if statement.label in ir.escapes(body) else body


def _defined_once(body: ir.Body, definitions: Counter[ir.Var]) -> ir.Body:
    """Drop each definition that a variable's only assignment replaces before anything reads it."""
    result: dict[int, ir.Statement] = {}
    unread: dict[ir.Var, int] = {}  # the place of each such definition so far
    for number, statement in enumerate(body):
        for variable in (used for inner in ir.walk((statement,)) for used in inner.uses()):
            unread.pop(variable, None)
        result[number] = statement.map_bodies(lambda inner: _defined_once(inner, definitions))
        if isinstance(statement, ir.Let) and definitions[statement.result] == 2:
            unread[statement.result] = number
        elif isinstance(statement, ir.Assign) and statement.result in unread:
            del result[unread.pop(statement.result)]
            result[number] = ir.Let(statement.at, statement.result, statement.value)
        elif ir.escapes((statement,)):  # a lane that jumps keeps the first value
            unread.clear()
    return tuple(result.values())
