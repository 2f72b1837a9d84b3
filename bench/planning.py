"""The time to plan a graph: `python -m bench.planning`."""

import functools
import statistics

import jax
import jax.numpy as jnp

import npujax
from bench.plain import as_plain_function, is_plain
from bench.timing import median_milliseconds
from npujax.graph.mlir.reader import read_module
from npujax.runtime.graphs.options import GraphOptions
from tests import corpus


def chain(count: int) -> str:
    """Rounds of elementwise ops, a reduce and a broadcast, with about `count` ops in all."""

    def function(x: jax.Array, y: jax.Array) -> jax.Array:
        for _ in range(count // 10):
            z = jnp.exp(x * y - x) / (y + x)
            x = jnp.abs(z) * x - z.max(1)[:, None]
        return x

    return npujax.trace(function, *[npujax.spec(512, 384, dtype="float32")] * 2).to_mlir()


def plan(text: str, mode: str = "source") -> npujax.Program:
    program = npujax.parse(text, mode=mode)
    program.plan()
    return program


def plain_compilation(program: npujax.Program) -> None:
    """Trace and compile the kernel's ops on whole tensors, with no guard for exactness."""

    graph = program.fused.graph
    shapes = [jax.ShapeDtypeStruct(arg.type.shape, arg.type.dtype.numpy) for arg in graph.args]
    with jax.enable_x64(True):
        jax.jit(as_plain_function(graph)).lower(*shapes).compile()


def main() -> None:
    short, long = chain(200), chain(2000)
    for mode in ("source", "compiled"):
        few, many = median_milliseconds(*(functools.partial(plan, t, mode) for t in (short, long)), repeats=3)
        print(f"{mode}: 200 ops {few:.0f} ms, 2,000 ops {many:.0f} ms, ratio {many / few:.1f} (at most 15)")
    rows = list(_corpus_rows())
    if rows:
        reading, planning, compiling = (statistics.median(column) for column in zip(*rows, strict=True))
        share = statistics.median(row[1] / row[2] for row in rows)
        print(
            f"median of {len(rows)} corpus kernels: reading {reading:.1f} ms, planning {planning:.1f} ms, "
            f"jax.jit {compiling:.0f} ms; planning / jit {share:.3f} (under 0.1)"
        )


def _corpus_rows():

    for path, case in corpus.cases("schedule").items():
        if "sample_args" in case or len(case["entries"]) > 1:
            continue
        text = path.read_text(encoding="utf-8")
        program, module = plan(text), read_module(text, path.name)
        if is_plain(program.fused.graph):
            yield median_milliseconds(
                functools.partial(read_module, text, path.name),
                lambda module=module: npujax.Program(module, GraphOptions()).plan(),
                lambda program=program: (jax.clear_caches(), plain_compilation(program)),
                repeats=3,
            )


if __name__ == "__main__":
    main()
