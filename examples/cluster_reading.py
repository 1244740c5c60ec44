"""Read a store on a Dask cluster: python examples/cluster_reading.py [SCHEDULER FOLDER].

With no arguments, it starts a cluster on this machine. With a scheduler's address, give a folder
that its workers see at the same path.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster
from sample import write_sample

import chunkflow


def count_words(partition):
    return np.count_nonzero(partition["a"])


def lengths_and_rating(batch):
    return np.count_nonzero(batch["a"], axis=1), batch["h"]


def read(client, folder):
    source, store = write_sample(folder / "reviews.h5"), folder / "reviews.zarr"
    print(chunkflow.convert(source, store, client=client))
    ds = chunkflow.open_dataset(store, memory_budget="128MiB")  # for each worker
    for number in (1, 2):
        before = ds.stats.bytes_read
        words = sum(ds.map_partitions(count_words, client))
        print(f"pass {number}: {words:,} words, {ds.stats.bytes_read - before:,} bytes read")
    loader = ds.batches(256, shuffle=True, transform=lengths_and_rating, client=client)
    print(f"an epoch of {sum(len(rating) for _lengths, rating in loader):,} rows")


if __name__ == "__main__":
    address, shared = [*sys.argv[1:], None, None][:2]
    cluster = address or LocalCluster(
        n_workers=2, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )
    with Client(cluster) as client, tempfile.TemporaryDirectory(dir=shared) as folder:
        read(client, Path(folder))
    if not address:
        cluster.close()
