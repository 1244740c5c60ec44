"""An epoch: its schedule, its batches, and where it stands."""
