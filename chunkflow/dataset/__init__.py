"""What users hold and call: datasets, their partitions and their views."""
