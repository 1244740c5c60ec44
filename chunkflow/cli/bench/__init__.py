"""`chunkflow bench`: where the time and memory go, on the user's own data."""
