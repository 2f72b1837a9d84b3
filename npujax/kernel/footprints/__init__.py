"""Works out on the host which bytes a call of register code reads and writes: its *footprint*.

A load fills a whole register, often from past the valid data, and masks drop the excess later. So only the
lanes that reach a store count as read. To find them, the call is run once more in NumPy, for its addresses
and masks alone, and then followed backwards.

That needs only a few integers from the real run. So a trace has one record for each call, however many
accesses it makes, and calls with equal integers are worked out once.

In this package a *lane* is an element of a register.
"""
