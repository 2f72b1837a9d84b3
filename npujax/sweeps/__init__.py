"""Sweeps: run and judge many cases of one graph or kernel.

`selection` reads the cases from a table or a list, or generates them from the program's tiling. `running`
sorts them into buckets that share a compilation, and hands them as tasks to `runners`. There, a `harness`
checks, runs and judges each case. `store` keeps the results, so that a sweep which is stopped can resume.
"""
