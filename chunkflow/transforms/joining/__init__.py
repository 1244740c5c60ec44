"""Several sources as one: their order, the dimension along which they meet, and the checks."""
