"""Trees of Python objects: saving them, loading them, and reading them a record at a time."""
