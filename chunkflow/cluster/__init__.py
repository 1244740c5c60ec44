"""Running tasks on a Dask cluster. `distributed` is imported only once a client is given."""
