"""The `pl` functions of the Cube core."""
