"""One way to plan, run and check a kernel."""
