"""Opening a store, and reading its arrays."""
