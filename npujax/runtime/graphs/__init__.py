"""Fuses, schedules and runs HFusion graphs. `program.Program` is their `Runnable`."""
