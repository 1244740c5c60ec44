"""Trees and arrays that are made from others."""
