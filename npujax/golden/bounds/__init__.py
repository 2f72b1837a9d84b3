"""Works out, for each element of an output, the values that rounding can explain.

The program runs on intervals instead of floats: `graphs` and `kernels` make one such run, and `runs` unites
several. The result is an estimate, not a proof. `runs` only samples the outcomes of uncertain comparisons,
and `tightening` narrows very wide intervals by sampling. A bound that is too narrow fails a correct device,
and one that is too wide passes a faulty device.
"""
