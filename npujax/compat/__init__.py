"""Stand-ins for the vendor's packages, so that PyPTO Pro scripts and tests run with no edit."""
