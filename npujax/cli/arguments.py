"""Matches `--input`, `--shape` and `--scalar` to a program's parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npujax.cli.flags import sizes
from npujax.diagnostics import did_you_mean, error
from npujax.golden import files, reader
from npujax.runtime.arrays import scalar_argument
from npujax.runtime.runnable import Parameter, with_scalars


@dataclass(frozen=True)
class Arguments:
    """For each parameter: an array or a number, a tuple if only its shape is known, or None for neither."""

    parameters: Sequence[Parameter]
    known: Sequence[Any]
    by_order: Sequence[str] = ()  # those that took a folder's file with no name to go by

    @property
    def missing(self) -> list[Parameter]:
        """The parameters whose sizes are open. A scalar that sets no size can be drawn."""
        pairs = zip(self.parameters, self.known, strict=True)
        return [each for each, known in pairs if known is None and (each.shape is not None or each.size)]

    def described(self) -> list[Any]:
        """Return the arguments as `Runnable.plan` takes them, or refuse if a size is open."""
        for each in self.missing:
            flag = (
                f"--scalar {each.name}=N" if each.shape is None else f"--shape {each.name}={_pattern(each)}"
            )
            hint = f"give it with {flag}, where N stands for a number; or with --input"
            raise error("usage", f"the size of {each.name} is dynamic", help=hint)
        return with_scalars(self.known)


def match_arguments(
    parameters: Sequence[Parameter], inputs: Sequence[str], shapes: Sequence[str], scalars: Sequence[str]
) -> Arguments:
    """Return what the flags say of each parameter. A flag is `NAME=VALUE`, or a value for the next one."""
    given, by_order = _inputs(parameters, inputs, scalars)
    known: dict[Parameter, Any] = {}
    raw: dict[Parameter, Path] = {}  # these files may need a shape from the flags, or from another argument
    for each, value in given.items():
        if not isinstance(value, Path):
            known[each] = value
        elif each.shape is not None and files.lacks_shape(value):
            raw[each] = value
        else:
            known[each] = _read(each, value, None)
    known |= _scalars(parameters, scalars, known)
    known |= _shapes(parameters, shapes, known)
    # Those with the fewest open sizes come first, since each file that is read may settle a size.
    for each in sorted(raw, key=lambda each: (each not in known, _pattern(each).count("N"))):
        shape = _completed(parameters, known)[parameters.index(each)]
        known[each] = _read(each, raw[each], shape)
    return Arguments(parameters, _completed(parameters, known), by_order)


def _inputs(
    parameters: Sequence[Parameter], inputs: Sequence[str], scalars: Sequence[str]
) -> tuple[dict[Parameter, Any], list[str]]:
    """Return the path or the array that `--input` gives each parameter, and `Arguments.by_order`."""
    named, bare = _split("--input", inputs, parameters, {})
    paths = {each: Path(text) for each, text in named.items()}
    if len(bare) == 1 and Path(bare[0]).is_dir():
        in_folder, by_order = _in_folder(Path(bare[0]), parameters)
        overridden = {_name_in(text) for text in (*inputs, *scalars) if "=" in text}
        return paths | {each: x for each, x in in_folder.items() if each.name not in overridden}, by_order
    rest = [each for each in parameters if each not in named]
    return paths | {each: Path(text) for each, text in _in_order("--input", bare, rest).items()}, []


def _scalars(
    parameters: Sequence[Parameter], texts: Sequence[str], known: Mapping[Parameter, Any]
) -> dict[Parameter, Any]:
    named, bare = _split("--scalar", texts, parameters, known)
    free = [each for each in parameters if each.shape is None and each not in known and each not in named]
    given = named | _in_order("--scalar", bare, free)
    return {each: _scalar(each, text) for each, text in given.items()}


def _shapes(
    parameters: Sequence[Parameter], texts: Sequence[str], known: Mapping[Parameter, Any]
) -> dict[Parameter, Any]:
    """Return what `--shape` gives. Bare ones go to the first group of parameters that they fit."""
    named, bare = _split("--shape", texts, parameters, known)
    rest = [each for each in parameters if each not in known and each not in named]
    tensors = [each for each in rest if each.shape is not None]
    if len(bare) == len(rest):
        takers = rest
    elif len(bare) == len(tensors):
        takers = tensors
    else:
        takers = [each for each in tensors if not each.has_static_shape] or tensors
    found: dict[Parameter, Any] = {}
    for each, text in (named | _in_order("--shape", bare, takers)).items():
        if each.shape is not None:
            found[each] = sizes(text, "--shape")
        elif text.strip().lower() not in ("", "scalar"):
            found[each] = _scalar(each, text)
    return found


def _read(parameter: Parameter, path: Path, shape: Sequence[int] | None) -> Any:
    declared = [size if isinstance(size, int) else None for size in parameter.shape or ()]
    array = files.read_array(path, parameter.dtype, declared if shape is None else shape)
    return array.reshape(()) if parameter.shape is None and array.size == 1 else array


def _in_folder(folder: Path, parameters: Sequence[Parameter]) -> tuple[dict[Parameter, Any], list[str]]:
    """Return the inputs of a golden, a sample or a TTK case, and the names that only their order matched."""
    if reader.find_manifest(folder):
        stored = reader.read_case(folder).inputs
        if len(stored) != len(parameters):
            message = f"expected {len(parameters)} inputs, but found {len(stored)}"
            raise error("usage", message, file=str(folder))
        return {each: given.array for each, given in zip(parameters, stored, strict=True)}, []
    found = {}
    for each in parameters:
        for place in (folder, folder / "input"):
            path = place / f"input_{each.name}.bin"
            if path.is_file():
                found[each] = path
    tensors = [path for path in reader.numbered_files(folder, "input") if not reader.is_absent(path)]
    scalars = [path for path in reader.numbered_files(folder, "scalar") if not reader.is_absent(path)]
    if found or len(tensors) == len(parameters):
        return found or dict(zip(parameters, tensors, strict=True)), []
    takers = [each for each in parameters if each.shape is not None]
    is_all = len(tensors) == len(takers)
    takers = [each for each in takers if is_all or each.use != "written"]
    numbers = [each for each in parameters if each.shape is None]
    if not tensors or len(tensors) > len(takers) or len(scalars) > len(numbers):
        expected = f"up to {len(takers)} input and {len(numbers)} scalar files"
        raise error(
            "file", f"expected {expected}, but found {len(tensors)} and {len(scalars)}", file=str(folder)
        )
    found = dict(zip(takers, tensors, strict=False)) | dict(zip(numbers, scalars, strict=False))
    return found, [] if is_all else [each.name for each in found]


def _split(
    flag: str, texts: Sequence[str], parameters: Sequence[Parameter], taken: Mapping[Parameter, Any]
) -> tuple[dict[Parameter, str], list[str]]:
    """Return the values that name their parameter, and those that do not."""
    by_name = {each.name: each for each in parameters}
    named = {}
    bare = []
    for text in texts:
        _, equals, value = text.partition("=")
        name = _name_in(text)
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


def _name_in(text: str) -> str:
    return text.partition("=")[0].strip().removeprefix("%")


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
    """Return its shape as `--shape` takes it, with N for each dynamic size."""
    return "x".join(str(size) if isinstance(size, int) else "N" for size in parameter.shape or ())
