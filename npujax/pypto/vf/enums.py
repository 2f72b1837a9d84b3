"""The enumerations that `vf` operations take. Each is a name of `pl`."""

from enum import Enum

BinType = Enum("BinType", "BIN0 BIN1")
CastLayout = Enum("CastLayout", "ZERO ONE TWO THREE", start=0)
DataCopyMode = Enum("DataCopyMode", "NORM DATA_BLOCK_LOAD DATA_BLOCK_COPY")
DuplicatePos = Enum("DuplicatePos", "LOWEST HIGHEST")
HistType = Enum("HistType", "ACCUMULATE FREQUENCY")
IndexOrder = Enum("IndexOrder", "INCREASE_ORDER DECREASE_ORDER")
LoadDist = Enum(
    "LoadDist",
    "NORM BRC BRC_B8 BRC_B16 BRC_B32 US US_B8 US_B16 DS DS_B8 DS_B16 UNPK UNPK_B8 UNPK_B16 UNPK_B32 UNPK4 "
    "BLK E2B E2B_B16 E2B_B32 DINTLV_B8 DINTLV_B16 DINTLV_B32",
)
MaskPattern = Enum("MaskPattern", "ALL ALLF VL1 VL2 VL3 VL4 VL8 VL16 VL32 VL64 VL128 M3 M4 H Q")
MaskWidth = Enum("MaskWidth", "B32 B16")
MemBarMode = Enum(
    "MemBarMode", "VST_VLD VLD_VST VST_VST VST_LD VST_ST VLD_ST ST_VLD ST_VST LD_VST VV_ALL VS_ALL SV_ALL"
)
MergeMode = Enum("MergeMode", "ZEROING MERGING")
PackPart = Enum("PackPart", "LOWER UPPER")
SaturateMode = Enum("SaturateMode", "OFF ON")
SaturationFlagMode = Enum("SaturationFlagMode", "FLOAT FLOAT8 INT CAST")
SqueezeMode = Enum("SqueezeMode", "NO_STORE_REG STORE_REG")
StoreDist = Enum(
    "StoreDist",
    "NORM NORM_B8 NORM_B16 NORM_B32 FIRST_ELEMENT FIRST_ELEMENT_B8 FIRST_ELEMENT_B16 FIRST_ELEMENT_B32 "
    "PACK PACK_B16 PACK_B32 PACK_B64 PACK4 PACK4_B32 INTLV INTLV_B8 INTLV_B16 INTLV_B32",
)
VFRoundMode = Enum("VFRoundMode", "CAST_ROUND CAST_RINT CAST_FLOOR CAST_CEIL CAST_TRUNC CAST_ODD CAST_HYBRID")
