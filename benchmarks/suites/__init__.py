"""Each suite is a function of the cases, which prints its table."""
