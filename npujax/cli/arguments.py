"""Matches `--input`, `--shape` and `--scalar` to a program's parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npujax.cli.flags import sizes
from npujax.diagnostics import did_you_mean, error
from npujax.golden.files import read_array
from npujax.golden.inputs import make_input
from npujax.runtime.arrays import scalar_argument
from npujax.runtime.parameters import Parameter


@dataclass(frozen=True)
class Arguments:
    """For each parameter: an array or a number, a tuple if only its shape is known, or None for neither."""

    parameters: Sequence[Parameter]
    known: Sequence[Any]

    @property
    def missing(self) -> list[Parameter]:
        """Those whose sizes are open. A scalar that sets no size can be drawn."""
        pairs = zip(self.parameters, self.known, strict=True)
        return [each for each, known in pairs if known is None and (each.shape is not None or each.size)]

    def described(self) -> list[Any]:
        """What `plan` takes."""
        for each in self.missing:
            flag = (
                f"--scalar {each.name}=N" if each.shape is None else f"--shape {each.name}={_pattern(each)}"
            )
            raise error(
                "usage", f"the size of {each.name} is dynamic", help=f"give it with {flag}, or --input"
            )
        return [0 if known is None else known for known in self.known]

    def made(self, seed: int) -> list[Any]:
        """Every argument as an array."""
        return [
            make_input(each, known or (), seed, number)
            if known is None or isinstance(known, tuple)
            else known
            for number, (each, known) in enumerate(zip(self.parameters, self.known, strict=True))
        ]


def match_arguments(
    parameters: Sequence[Parameter], inputs: Sequence[str], shapes: Sequence[str], scalars: Sequence[str]
) -> Arguments:
    """Each flag is `NAME=VALUE`, or a bare value that goes to the next parameter in order."""
    known: dict[Parameter, Any] = {}
    named, bare = _split("--input", inputs, parameters, known)
    for each, text in (named | _in_order("--input", bare, [p for p in parameters if p not in named])).items():
        known[each] = read_array(Path(text), each.dtype)
    named, bare = _split("--scalar", scalars, parameters, known)
    free = [each for each in parameters if each.shape is None and each not in known and each not in named]
    known |= {each: _scalar(each, text) for each, text in (named | _in_order("--scalar", bare, free)).items()}
    named, bare = _split("--shape", shapes, parameters, known)
    rest = [each for each in parameters if each not in known and each not in named]
    tensors = [each for each in rest if each.shape is not None]
    dynamic = [each for each in tensors if not all(isinstance(size, int) for size in each.shape or ())]
    takers = next((group for group in (rest, tensors) if len(group) == len(bare)), dynamic or tensors)
    for each, text in (named | _in_order("--shape", bare, takers)).items():
        if each.shape is not None:
            known[each] = sizes(text, "--shape")
        elif text.strip().lower() not in ("", "scalar"):
            known[each] = _scalar(each, text)
    return Arguments(parameters, _completed(parameters, known))


def _split(
    flag: str, texts: Sequence[str], parameters: Sequence[Parameter], taken: Mapping[Parameter, Any]
) -> tuple[dict[Parameter, str], list[str]]:
    by_name, named, bare = {each.name: each for each in parameters}, {}, []
    for text in texts:
        name, equals, value = text.partition("=")
        name = name.strip().removeprefix("%")
        if not equals or (flag == "--input" and name not in by_name and Path(text).exists()):
            bare.append(text)
        elif name not in by_name:
            hint = did_you_mean(name, by_name) or f"the arguments are {', '.join(by_name)}"
            raise error("usage", f"{flag} {text}: there is no argument {name!r}", help=hint)
        elif by_name[name] in named or by_name[name] in taken:
            raise error("usage", f"{flag} {text}: {name} is given twice")
        else:
            named[by_name[name]] = value
    return named, bare


def _in_order(flag: str, texts: Sequence[str], takers: Sequence[Parameter]) -> dict[Parameter, str]:
    if len(texts) > len(takers):
        names = ", ".join(each.name for each in takers) or "none"
        raise error(
            "usage", f"{flag} is given {len(texts)} times, but the arguments that can take it are: {names}"
        )
    return dict(zip(takers, texts, strict=False))


def _scalar(parameter: Parameter, text: str) -> Any:
    if parameter.shape is not None:
        raise error("usage", f"{parameter.name} is a tensor; give it with --input or --shape")
    try:
        word = {"true": "1", "false": "0"}.get(text.strip().lower(), text)
        number = float(word) if parameter.dtype.is_float else int(word)
    except ValueError:
        raise error("usage", f"{parameter.name} takes one {parameter.dtype} number, not {text!r}") from None
    return scalar_argument(number, parameter.dtype, parameter.name, None)


def _completed(parameters: Sequence[Parameter], known: Mapping[Parameter, Any]) -> list[Any]:
    """Fill in the shapes that are static, or that follow from those that were given."""
    named: dict[int | str, int] = {}
    for each, value in known.items():
        named.update(zip(each.shape or (), getattr(value, "shape", value), strict=False))
        if each.size and not value.shape:
            named[each.size] = int(value)

    def inferred(each: Parameter) -> Any:
        if each.shape is None:
            return _scalar(each, str(named[each.size])) if each.size in named else None
        shape = tuple(size if isinstance(size, int) else named.get(size) for size in each.shape)
        return None if None in shape else shape

    return [known[each] if each in known else inferred(each) for each in parameters]


def _pattern(parameter: Parameter) -> str:
    return "x".join(str(size) if isinstance(size, int) else "N" for size in parameter.shape or ())
