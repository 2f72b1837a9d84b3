"""What each format calls the files of a case. Paths are relative to the golden's folder."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from npujax.diagnostics import did_you_mean, error
from npujax.golden.case import Case

FORMATS = ("npy", "bin", "pt", "ttk", "ttk-npy", "ttk-pt")
MANIFEST = "manifest.json"
# The suffix of a sibling of a TTK case's folder. It holds the files that TTK refuses in its own folder.
BESIDE = ".npujax"


@dataclass(frozen=True)
class Format:
    name: str = "npy"
    case: str = "case"  # TTK's testcase_name
    renamed: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.name not in FORMATS:
            raise error("usage", f"the format must be one of {', '.join(FORMATS)}, not {self.name!r}")
        if self.is_ttk and (not self.case or self.case_folder.endswith(BESIDE)):
            raise error("usage", f"{self.case!r} cannot name a case's folder")
        if self.is_ttk and self.renamed:
            raise error("usage", "TTK fixes the names of its files, so they cannot be renamed")

    @property
    def is_ttk(self) -> bool:
        return self.name.startswith("ttk")

    @property
    def case_folder(self) -> str:
        return ttk_folder(self.case)

    @property
    def shares_folder(self) -> bool:
        """Whether other files lie in the folder: a sample's build, or TTK's other cases."""
        return self.is_ttk or self.name == "bin"

    @property
    def suffix(self) -> str:
        return "." + self.name.removeprefix("ttk-").replace("ttk", "bin")

    @property
    def manifest(self) -> str:
        return self.extra(MANIFEST)

    def extra(self, name: str) -> str:
        """Return the path of a file that only npujax reads."""
        return f"{self.case_folder}{BESIDE}/{name}" if self.is_ttk else name

    def stored_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape that the file `name` states. TTK wants one element in place of rank 0."""
        if self.is_ttk and not shape and name.startswith(f"{self.case_folder}/"):
            return (1,)
        return shape

    def files(self, case: Case) -> dict[tuple[str, int], str]:
        """Return the path of each file of the case, by the kind of array and its number."""
        names: dict[tuple[str, int], str] = {}
        if self.is_ttk:
            names = self._ttk(case)
        elif self.name == "bin":
            names = self._sample(case)
        beside = "output/" if self.name == "bin" else ""
        for number in range(len(case.inputs)):
            names.setdefault(("input", number), self.extra(f"input_{number}{self.suffix}"))
        for number, output in enumerate(case.outputs):
            names.setdefault(("golden", number), f"golden_{number}{self.suffix}")
            if output.reference is not None:
                names["reference", number] = self.extra(f"{beside}float64_{number}{self.suffix}")
            if output.writers is not None:
                names["writers", number] = self.extra(f"writers_{number}.npz")
            if output.bound is not None:
                names["bounds", number] = self.extra(f"{beside}bounds_{number}.npz")
        for number, word in enumerate(_words(case.values)):
            names["value", number] = self.extra(f"{beside}value_{word}{self.suffix}")
        return self._with_new_names(names)

    def _sample(self, case: Case) -> dict[tuple[str, int], str]:
        """Return the names that the vendor's samples give to inputs and goldens."""
        inputs = _words(each.name for each in case.inputs)
        outputs = _words(each.name for each in case.outputs)
        names = {("input", number): f"input/input_{word}.bin" for number, word in enumerate(inputs)}
        for number, word in enumerate(outputs):
            names["golden", number] = f"output/golden_{word}.bin" if len(outputs) > 1 else "output/golden.bin"
        return names

    def _ttk(self, case: Case) -> dict[tuple[str, int], str]:
        """Return TTK's names. Scalars lie beside the case's folder, since TTK refuses them in it."""
        names = {}
        homes = (("tensor", f"{self.case_folder}/input"), ("scalar", self.extra("scalar")))
        for role, start in homes:
            members = [(number, each) for number, each in enumerate(case.inputs) if each.role == role]
            for index, (number, each) in enumerate(members):
                names["input", number] = f"{start}_{index}_{each.array.dtype.name}"
        for number, output in enumerate(case.outputs):
            name = f"{self.case_folder}/golden_{number}_{output.array.dtype.name}"
            if self.suffix == ".bin":
                name += f"__shape_{'x'.join(map(str, output.array.shape)) or 'scalar'}"
            names["golden", number] = name
        return {key: name + self.suffix for key, name in names.items()}

    def _with_new_names(self, names: dict[tuple[str, int], str]) -> dict[tuple[str, int], str]:
        for old, new in self.renamed.items():
            if old not in names.values():
                hint = did_you_mean(old, names.values()) or f"the files are {', '.join(names.values())}"
                raise error("usage", f"there is no file {old} to rename", help=hint)
            if not is_inside(new) or PurePosixPath(new).suffix != PurePosixPath(old).suffix:
                raise error("usage", f"{new!r} must lie inside the folder, and end as {old} does")
        names = {key: PurePosixPath(self.renamed.get(name, name)).as_posix() for key, name in names.items()}
        twice = [name for name, count in Counter(map(str.lower, names.values())).items() if count > 1]
        if twice:
            raise error("usage", f"two files would be called {twice[0]}")
        return names


def ttk_folder(case: str) -> str:
    """Return the name of the folder in which TTK looks for the case with this `testcase_name`."""
    plain = re.sub(r"[^A-Za-z0-9_.-]+", "_", case).strip("._")
    if plain == case and len(plain) <= 120:
        return case
    digest = hashlib.sha256(case.encode(errors="surrogatepass")).hexdigest()
    return f"{plain[:96]}-{digest[:12]}"


def is_inside(name: str) -> bool:
    """Whether a path stays inside the folder that it is relative to, on any system."""
    path = PurePosixPath(name)
    return (
        bool(path.parts)
        and not path.is_absolute()
        and ".." not in path.parts
        and not re.search(r"[\\:\0]", name)
    )


def _words(names: Iterable[str]) -> list[str]:
    """Return the names made safe for a file's name, and distinct even where letter case is ignored."""
    words = [re.sub(r"[^\w.-]", "_", name.removeprefix("%"))[:100] for name in names]
    counts = Counter(word.lower() for word in words)
    return [word if counts[word.lower()] == 1 else f"{word}.{n}" for n, word in enumerate(words)]
