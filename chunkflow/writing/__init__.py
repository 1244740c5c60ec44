"""Writing stores directly: rows as they come, whole arrays and attributes."""
