"""UB: its layout, capacity and alignment."""
