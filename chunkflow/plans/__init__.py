"""Pure functions of shapes and numbers. Nothing here reads or writes."""
