"""The memory budget and the chunk cache inside it."""
