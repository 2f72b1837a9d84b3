"""The flash attention of flash_attention.py as a serial loop. `pipeline=` adds the flags and the head start.

The flags come from the `fwd_ids` and `bwd_ids` of the three buffers that pass between the cores.
"""

import flash_attention as by_hand
from flash_attention import Heads

import npujax.language as pl

score = pl.pipeline.stage(by_hand.score)
weigh = pl.pipeline.stage(by_hand.weigh)
mix = pl.pipeline.stage(by_hand.mix)
accumulate = pl.pipeline.stage(by_hand.accumulate)


@pl.jit(pipeline=pl.pipeline.PipelineConfig(preload=by_hand.AHEAD))
def pipelined_attention(q: Heads, k: Heads, v: Heads, out: Heads):
    scores, weights, mixed, cube, vector = by_hand.make_buffers()
    for number in pl.range(by_hand.count_steps(q, k)):
        step = by_hand.make_step(number, q, k)
        with pl.section_cube():
            score(step, q, k, scores, cube)
        with pl.section_vector():
            weigh(step, scores, weights, vector)
        with pl.section_cube():
            mix(step, v, weights, mixed, cube)
        with pl.section_vector():
            accumulate(step, mixed, out, vector)


def main():
    by_hand.compare_with_numpy(pipelined_attention)


if __name__ == "__main__":
    main()
