"""The bytes and documents that docs/format.md specifies."""
