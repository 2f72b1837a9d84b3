"""The compiler's rewrites of shapes and order, and the pipeline that runs every rewrite."""
