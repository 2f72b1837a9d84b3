"""PyPTO's exception classes. A launch raises these, so that an author's `pytest.raises(ValueError)` holds."""

import contextlib
from collections.abc import Iterator

from npujax.diagnostics import Error


class InvalidArgument(Error, ValueError):
    pass


class InvalidOperation(Error, ValueError):
    pass


class InvalidShape(Error, ValueError):
    pass


class InvalidVal(Error, ValueError):
    pass


class OutOfRange(Error, ValueError):
    pass


class InvalidType(Error, TypeError):
    pass


class NotSupported(Error, NotImplementedError):
    pass


class NameNotFound(Error, NameError):
    pass


_BY_CODE: dict[str, type[Error]] = {
    "launch": InvalidArgument,
    "usage": InvalidArgument,
    "syntax": InvalidOperation,
    "shape": InvalidShape,
    "misaligned": InvalidVal,
    "divide-by-zero": InvalidVal,
    "out-of-bounds": OutOfRange,
    "type": InvalidType,
    "unsupported": NotSupported,
}
CLASSES = {"PyptoProError": Error} | {kind.__name__: kind for kind in (*_BY_CODE.values(), NameNotFound)}


@contextlib.contextmanager
def as_upstream_raises() -> Iterator[None]:
    """Raise each refusal of the block as the class that PyPTO raises for it."""
    try:
        yield
    except Error as refusal:
        first = refusal.diagnostics[0]
        kind = NameNotFound if first.subcode == "undefined-name" else _BY_CODE.get(first.code, Error)
        if isinstance(refusal, kind):
            raise
        raise kind(*refusal.diagnostics).with_traceback(refusal.__traceback__) from None
