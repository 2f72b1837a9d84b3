"""A scheduler of one's own: a few rows a step, each summed in chunks of 1,024.

npujax plan examples/layer_norm.mlir --scheduler examples/row_scheduler.py:RowScheduler
"""

from npujax.autoschedule import Scheduler, Tiling, buffer_bytes, maximum, minimum

CHUNK = 1024


class RowScheduler(Scheduler):
    def recognises(self, graph):
        """Matrices whose rows are reduced, with one result of their shape."""
        reduces = [node for node in graph.nodes if node.op == "linalg.reduce"]
        along_rows = all(n.inputs[0].type.rank == 2 and n.attrs["dimensions"] == (1,) for n in reduces)
        shapes = [value.type.shape for value in graph.results]
        return bool(reduces) and along_rows and shapes == [reduces[0].inputs[0].type.shape]

    def tiling(self, info):
        rows = 8 * buffer_bytes(info) // info.smallest_bits // CHUNK
        return Tiling([minimum(info.extents[0], maximum(rows, 1)), CHUNK], parallel_cores=info.block_dim)

    def schedule(self, info, tiling, schedule):
        rows, chunk = tiling.tile_sizes
        (output,) = schedule.outputs
        schedule = schedule.tile_using_forall(output, {0: rows}, ["row"])
        schedule = schedule.tile_using_for(output, {1: chunk}, ["column"])
        for number, reduce in enumerate(info.reduces):
            schedule = schedule.tile_reduction(reduce, {1: chunk}, [f"sum{number}"])
        for loop in schedule.loops:
            schedule = schedule.fuse_into_containing(loop)
        return schedule.bind_to_cores("row", tiling.parallel_cores)
