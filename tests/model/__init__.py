"""Reference models. Nothing here may import npujax, so that one mistake cannot land on both sides."""
