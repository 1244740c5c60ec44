"""Proving that a store is whole, and that it holds what its source holds."""
