"""Other people's files, and their conventions."""
