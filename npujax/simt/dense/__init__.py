"""Large launches as whole-array programs: what does not depend on data is settled before JAX sees them."""
