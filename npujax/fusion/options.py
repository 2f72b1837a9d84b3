"""The options that steer fusion, with their validation. They mirror those of the pass `hfusion-fuse-ops`."""

from dataclasses import dataclass

from npujax.diagnostics import error
from npujax.fusion.rules import KINDS

OUTPUT_MODES = ("multi", "single", "single-aggr")


@dataclass(frozen=True)
class FusionOptions:
    """docs/fusion.md explains each field."""

    fusion_kind: str | None = None
    output_mode: str = "multi"
    max_horizontal_fusion_size: int = -1
    multi_kernel: bool = False
    move_out_to_param: bool = False

    def __post_init__(self) -> None:
        if self.fusion_kind is not None and self.fusion_kind not in KINDS:
            self._refuse("fusion_kind", f"one of {', '.join(KINDS)}")
        if self.output_mode not in OUTPUT_MODES:
            self._refuse("output_mode", f"one of {', '.join(OUTPUT_MODES)}")
        if type(self.max_horizontal_fusion_size) is not int or self.max_horizontal_fusion_size < -1:
            self._refuse("max_horizontal_fusion_size", "a count, or -1 for no limit")
        for name in ("multi_kernel", "move_out_to_param"):
            if not isinstance(getattr(self, name), bool):
                self._refuse(name, "True or False")

    def _refuse(self, name: str, expected: str) -> None:
        raise error("usage", f"{name} must be {expected}, not {getattr(self, name)!r}")
