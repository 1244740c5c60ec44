"""What `decode=True` makes of sources: the values that their conventions stand for."""
