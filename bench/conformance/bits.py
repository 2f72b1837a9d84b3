"""How many modules run, and give the bits of the tests' NumPy model.

    python -m bench.conformance.bits corpus [--match TEXT] [--min-elements N] [--max-elements N] [--specials]
    python -m bench.conformance.bits random|loops|pipeline [--first SEED] [--count N]

`corpus` and `random` tell the model how npujax's plan splits each reduce. `loops` does not: there the
model runs the loops that the vendor's scheduler makes of each random kernel. `pipeline` compares
`compiled` mode with the model's run of all that `-lower-hfusion-pipeline` makes of it.
"""

import argparse
import collections
import functools
import warnings

import jax
import numpy as np

import npujax
from tests.numerics import corpus_inputs
from tests.numerics.checks import assert_same_results, modelled, through_compiler
from tests.random_graphs import random_kernel
from tests.support import any_bits, ordinary, with_specials

SAME = "run and equal the model"


class Skipped(Exception):
    """There is nothing to compare."""


def check_module(path, case, options):
    text = path.read_text(encoding="utf-8")
    for entry in case["entries"]:
        program = npujax.load(path, entry=entry, block_dim=20)
        if not options.min_elements <= corpus_inputs.largest_tensor(text, case) <= options.max_elements:
            raise Skipped("outside the sizes asked for")
        arguments = corpus_inputs.arguments(
            text, case, entry, with_specials if options.specials else ordinary
        )
        assert_same_results(program(*arguments), modelled(program, text, arguments, entry))


def check_random(seed):
    rng = np.random.default_rng(seed)
    under_jit = seed % 3 == 0  # a 32-bit caller's jit cannot take 64-bit tensors
    integers = ("i8", "i16", "i32", "i64")[: 3 if under_jit else 4]
    kernel = random_kernel(seed, elements=20_000, integers=integers, dynamic=seed % 5 == 0)
    tuning, tiles_per_step = int(rng.choice([0, 40, 150])), (None, 1, 3)[rng.integers(3)]
    program = npujax.parse(kernel.text, max_buffer_count_tuning=tuning, tiles_per_step=tiles_per_step)
    call = jax.jit(lambda *inputs: program(*inputs)) if under_jit else program
    for draw in (ordinary, functools.partial(with_specials, share=0.003), with_specials, any_bits):
        inputs = kernel.inputs(rng, draw)
        assert_same_results(call(*inputs), modelled(program, kernel.text, inputs))


def check_against_compiler(kernel, seed, passes, **options):
    reference = through_compiler(kernel.text, *passes)
    if reference is None:
        raise Skipped("the compiler makes no single tiled kernel on tensors")
    program = npujax.parse(kernel.text, block_dim=20, **options)
    for draw in (ordinary, with_specials) if options["mode"] == "compiled" else (ordinary,):
        inputs = kernel.inputs(np.random.default_rng(seed), draw)
        assert_same_results(program(*inputs), reference(*inputs))


def check_loops(seed):
    kernel = random_kernel(seed, elements=20_000, floats=("f32", "f16"), integers=(), plain_inits=True)
    if "arith.addf" not in kernel.text:
        raise Skipped("have no sum")
    passes = (
        "-hfusion-infer-func-fusion-kind",
        "-hfusion-auto-schedule=block-dim=20 max-buffer-count-tuning=100",
    )
    check_against_compiler(kernel, seed, passes, mode="source", max_buffer_count_tuning=100)


def check_pipeline(seed):
    passes = ["-lower-hfusion-pipeline=block-dim=20 hfusion-max-buffer-count-tuning=40"]
    check_against_compiler(
        random_kernel(seed, elements=20_000), seed, passes, mode="compiled", max_buffer_count_tuning=40
    )


CHECKS = {"random": check_random, "loops": check_loops, "pipeline": check_pipeline}


def report(checks):
    counts = collections.Counter()
    for name, check in checks:
        verdict, detail = SAME, None
        try:
            check()
        except KeyboardInterrupt:
            print(f"interrupted at {name}")
            break
        except Skipped as reason:
            verdict = f"skipped: {reason}"
        except npujax.Error as error:
            verdict, detail = (
                f"refused: {error.diagnostics[0].code}",
                error.diagnostics[0].message.split("\n")[0],
            )
        except AssertionError as error:
            verdict, detail = "run and differ", error
        except Exception as error:
            verdict, detail = "crash", repr(error)[:300]
        counts[verdict] += 1
        if detail:
            print(f"  {name}: {verdict}: {detail}", flush=True)
        if counts.total() % 20 == 0:
            jax.clear_caches()
    for verdict, count in counts.most_common():
        print(f"{count:4} of {counts.total()} {verdict}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=["corpus", *CHECKS], nargs="?", default="corpus")
    parser.add_argument("--match", default="", help="only files whose path holds this")
    parser.add_argument("--min-elements", type=int, default=0)
    parser.add_argument("--max-elements", type=int, default=200_000_000)
    parser.add_argument("--specials", action="store_true", help="mix in NaN, infinities and subnormals")
    parser.add_argument("--first", type=int, default=10_000)
    parser.add_argument("--count", type=int, default=200)
    options = parser.parse_args()
    warnings.simplefilter("ignore", npujax.KernelWarning)
    if options.kind == "corpus":
        modules = [(path, case) for path, case in corpus_inputs.modules() if options.match in str(path)]
        report((path.stem, functools.partial(check_module, path, case, options)) for path, case in modules)
    else:
        check = CHECKS[options.kind]
        report(
            (f"seed {n}", functools.partial(check, n))
            for n in range(options.first, options.first + options.count)
        )


if __name__ == "__main__":
    main()
