"""Runs a module on the CPU through the vendor's compiler and LLVM: an outside check on the NumPy model."""

import ctypes
import functools
import importlib.util
import re
import shutil
import subprocess

import ml_dtypes
import numpy as np
import pytest

from tests import vendor
from tests.model.graph import evaluate, read
from tests.model.graph.numbers import DTYPES, is_float
from tests.model.graph.text import walk

TRANSLATE = "mlir-translate-19"
IS_INSTALLED = bool(shutil.which(TRANSLATE) and importlib.util.find_spec("llvmlite"))
needs_cpu_route = pytest.mark.skipif(not IS_INSTALLED, reason=f"{TRANSLATE} or llvmlite is absent")

_PASSES = [
    *("-execution-engine-convert-hfusion-to-upstream", "-linalg-generalize-named-ops"),
    *("-decompose-tensor-concat", "-convert-elementwise-to-linalg", "-empty-tensor-to-alloc-tensor"),
    "-one-shot-bufferize=bufferize-function-boundaries function-boundary-type-conversion=identity-layout-map"
    " allow-return-allocs-from-loops",
    *("-annotation-lowering", "-convert-linalg-to-loops", "-expand-strided-metadata", "-lower-affine"),
    *(
        "-convert-scf-to-cf",
        "-arith-expand=include-bf16",
        "-llvm-request-c-wrappers",
        "-convert-math-to-llvm",
    ),
    *("-convert-math-to-libm", "-finalize-memref-to-llvm", "-convert-func-to-llvm", "-convert-to-llvm"),
    "-reconcile-unrealized-casts",
]
_LIBRARY = (
    "exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh erf"
)
_CAST = re.compile(
    r"(%\w+) = hfusion\.cast (\{.*?\} )?ins\((\S+) : (tensor<[\d?x]*(\w+)>)\) outs\(.*<[\d?x]*(\w+)>\)"
)


class OutsideLimits(Exception):
    """The route cannot compute this module."""


def _with_filled_empties(text):
    """The route would read uninitialised memory."""

    def fill(match):
        name, sizes, type_, element = match.groups()
        stem, zero = f"%blank_{name[1:]}", "0.0" if "f" in element else "0"
        return (
            f"{stem} = tensor.empty({sizes}) : {type_}\n{stem}_zero = arith.constant {zero} : {element}\n"
            f"{name} = linalg.fill ins({stem}_zero : {element}) outs({stem} : {type_}) -> {type_}"
        )

    return re.sub(r"(%\w+) = tensor\.empty\((.*?)\) : (tensor<[\d?x]*(\w+)>)", fill, text)


def _with_explicit_rounding(text):
    """The route ignores `round_mode`, so round to whole numbers in an op before the cast."""

    def repair(match):
        name, attributes, operand, type_, source, target = match.groups()
        mode = re.search(r"round_mode = #hfusion.round_mode<(\w+)>|$", attributes or "")[1] or "rint"
        from_float, to_float = "f" in source, "f" in target
        if target == "i1":
            raise OutsideLimits("it casts to i1 by the lowest bit")
        if "enable_overflow = false" in match[0] and not from_float and DTYPES[target] < DTYPES[source]:
            raise OutsideLimits("it never clamps")
        if from_float and not to_float and "cast_unsigned" in match[0]:
            raise OutsideLimits("it leaves a negative float undefined as an unsigned integer")
        if from_float and (source == target or not to_float):
            function = {"rint": "roundeven"}.get(mode, mode.removesuffix("withoverflow"))
            whole = f"%whole_{name[1:]}"
            return f"{whole} = math.{function} {operand} : {type_}\n" + match[0].replace(
                f"ins({operand} ", f"ins({whole} "
            )
        if to_float and mode != "rint" and not np.can_cast(DTYPES[source], DTYPES[target]):
            raise OutsideLimits("it narrows to a float only by rint")
        return match[0]

    return _CAST.sub(repair, text)


def _compile(llvm, ir):
    target = llvm.Target.from_default_triple()
    machine = target.create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=0
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(ir), machine)
    engine.finalize_object()
    return engine


@functools.cache
def _llvm():
    """llvmlite, and code that takes the float32 library functions in float64, as the contract does."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for library in ("libm.so.6", "libmlir_c_runner_utils.so.19.1"):
        llvm.load_library_permanently(library)
    wrappers = "".join(
        f"declare double @{name}(double)\n"
        f"define float @wide_{name}(float %x) {{\n%a = fpext float %x to double\n"
        f"%b = call double @{name}(double %a)\n%c = fptrunc double %b to float\nret float %c\n}}\n"
        for name in _LIBRARY.split()
    )
    engine = _compile(llvm, wrappers)
    for name in _LIBRARY.split():
        llvm.add_symbol(f"{name}f", engine.get_function_address(f"wide_{name}"))
    return llvm, engine


def _scalar_type(dtype):
    """A 16-bit float travels in the low half of a float register."""
    return ctypes.c_float if is_float(dtype) and dtype.itemsize < 4 else np.ctypeslib.as_ctypes_type(dtype)


def _argument(array, declared):
    if declared.shape is None:
        return _scalar_type(array.dtype).from_buffer_copy(array.tobytes().ljust(8, b"\0"))
    strides = [stride // array.itemsize for stride in array.strides]
    words = [array.ctypes.data, array.ctypes.data, 0, *array.shape, *strides]
    return (ctypes.c_int64 * len(words))(*words)


def _result_layout(declared):
    return (
        DTYPES[declared.element] if declared.shape is None else np.dtype(("i8", 3 + 2 * len(declared.shape)))
    )


def _result(words, declared):
    if declared.shape is None:
        return np.asarray(words)
    dtype, (_, data, offset, *layout) = DTYPES[declared.element], map(int, words)
    sizes, strides = layout[: len(declared.shape)], layout[len(declared.shape) :]
    span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    memory = np.frombuffer(ctypes.string_at(data + offset * dtype.itemsize, span * dtype.itemsize), np.uint8)
    flat = (memory & 1 if declared.element == "i1" else memory).view(f"u{dtype.itemsize}")
    return (
        np.lib.stride_tricks.as_strided(flat, sizes, [s * dtype.itemsize for s in strides]).copy().view(dtype)
    )


def run_on_cpu(text, entry, arguments):
    lowered = vendor.run("opt", text, *_PASSES)
    command = [TRANSLATE, "--allow-unregistered-dialect", "--mlir-to-llvmir"]
    translated = subprocess.run(command, input=lowered.stdout, capture_output=True, text=True)
    if lowered.returncode or translated.returncode:
        raise OutsideLimits("it does not lower")
    engine, function = _compile(_llvm()[0], translated.stdout), read(text).functions[entry]
    arrays = [np.array(argument, order="C") for argument in arguments]  # the kernel may write into them
    passed = [_argument(array, declared) for array, declared in zip(arrays, function.types, strict=True)]
    address, declared = engine.get_function_address(f"_mlir_ciface_{entry}"), function.ops[-1].types
    if len(declared) == 1 and declared[0].shape is None:
        dtype = DTYPES[declared[0].element]
        value = ctypes.CFUNCTYPE(_scalar_type(dtype))(address)(*passed)
        return [np.frombuffer(bytes(_scalar_type(dtype)(value)), dtype)[0, ...]]
    results = np.zeros(
        (), np.dtype([(str(n), _result_layout(t)) for n, t in enumerate(declared)], align=True)
    )
    ctypes.CFUNCTYPE(None)(address)(ctypes.c_void_p(results.ctypes.data), *passed)
    return [_result(results[str(n)], t) for n, t in enumerate(declared)]


def both_routes(text, entry, arguments):
    """(the model's results, the CPU route's), both with filled empties and reducing from left to right."""
    text = _with_filled_empties(vendor.opt(text))
    if any(op.attribute("overflow_mode") == "saturate" for op in walk(read(text).functions[entry].ops)):
        raise OutsideLimits("it never clamps")
    if placeholder := re.search(r"vnot|<maxui>|<minui>|hfusion.conv", text):
        raise OutsideLimits(f"version 1.2.0 gives {placeholder[0]} a wrong region")
    repaired = _with_explicit_rounding(text)
    return evaluate(text, *arguments, entry=entry, in_index_order=True), run_on_cpu(
        repaired, entry, arguments
    )


def distance(ours, theirs):
    """0 for the same bits. Otherwise the largest difference, in last places of the largest value."""
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    if not is_float(ours.dtype):
        return 0 if np.array_equal(ours, theirs) else np.inf
    a, b = ours.astype(np.float64), theirs.astype(np.float64)
    differs = (a.view(np.int64) != b.view(np.int64)) & ~(np.isnan(a) & np.isnan(b))
    if not differs.any():
        return 0
    place = float(ml_dtypes.finfo(ours.dtype).eps) * np.abs(a[np.isfinite(a)]).max(initial=1e-300)
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.abs(a - b)[differs].max() / place, nan=np.inf, posinf=np.inf)) or np.inf
