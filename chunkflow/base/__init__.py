"""What every layer uses: errors, sizes, limits, threads and progress."""
