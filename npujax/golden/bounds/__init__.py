"""Works out, for each element of an output, the values that rounding can explain."""
