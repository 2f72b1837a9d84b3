"""The handler of every `vf` operation that touches no memory, by name."""

from npujax.pypto.vf import arithmetic, casts, logic, masks, movements, reductions

HANDLERS = {
    name: handler
    for family in (arithmetic, casts, logic, masks, movements, reductions)
    for name, handler in family.HANDLERS.items()
}
