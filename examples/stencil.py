"""A five-point Laplacian with zeros beyond the edges, on two-dimensional blocks."""

import numpy as np

import npujax.language as pl

HEIGHT, WIDTH, SIDE = 60, 100, 16
Image = pl.Tensor[[HEIGHT, WIDTH], pl.DT_FP32]


@pl.vector_function(mode="simt")
def pixel(image: Image, y, x) -> pl.DT_FP32:
    if 0 <= y < HEIGHT and 0 <= x < WIDTH:
        return image[y, x]
    return 0.0


@pl.vector_function(mode="simt", max_threads=SIDE * SIDE)
def laplacian(image: Image, out: Image):
    thread = pl.simt.thread_idx()
    for y in pl.range(pl.simt.block_idx().x * SIDE + thread.y, HEIGHT, pl.simt.grid_dim().x * SIDE):
        for x in pl.range(thread.x, WIDTH, SIDE):
            around = pixel(image, y - 1, x) + pixel(image, y + 1, x) + pixel(image, y, x - 1)
            out[y, x] = around + pixel(image, y, x + 1) - 4 * image[y, x]


@pl.jit
def stencil(image: Image, out: Image):
    with pl.section_vector():
        laplacian[SIDE, SIDE](image, out)


def main():
    image = np.random.default_rng(0).standard_normal((HEIGHT, WIDTH), dtype=np.float32)
    out = np.empty_like(image)
    stencil[None, 4](image, out)
    p = np.pad(image, 1)
    np.testing.assert_array_equal(out, p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * image)


if __name__ == "__main__":
    main()
