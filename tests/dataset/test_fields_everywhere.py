"""Patches, cells, grids and episodes from a service, on a cluster, and in PyTorch's workers."""

import numpy as np
import pytest
from distributed import Client

import chunkflow
from tests.helpers import assert_same, needs, write_hdf5
from tests.science import (
    dense,
    make_cells,
    write_cells,
    write_episodes,
    write_month,
    write_volume,
)

pytestmark = pytest.mark.slow


def volume(folder):
    write_volume(path := folder / "v.h5", chunks=(16, 32, 32), compression="gzip")
    return [path], {}, lambda ds: ds.patches((8, 16, 16), jitter=True)


def cells(folder):
    paths = [write_cells(folder / f"{n}.h5ad", make_cells(seed=n, types="ABC"[n:])) for n in (0, 1)]
    return paths, {"decode": True}, lambda ds: ds


def weather(folder):
    paths = [write_month(folder / f"{month}.nc", month) for month in (1, 2)]
    return paths, {"decode": True}, lambda ds: ds.patches({"time": 4, "lat": 4, "lon": 5}, 3)


def episodes(folder):
    offsets = {"data/demo_0/action": range(4)}
    path = write_episodes(folder / "e.h5", [50])
    return [path], {}, lambda ds: ds.sequences(offsets=offsets, pad=True)


def matlab(folder):
    path = write_hdf5(folder / "m.mat", {"x": np.arange(600.0).reshape(6, 100)})
    return [path], {"row_axis": -1}, lambda ds: ds


@pytest.fixture(params=[volume, cells, weather, episodes, matlab], ids=lambda make: make.__name__)
def field(request, tmp_path):
    return request.param(tmp_path)


def by_place(batches):
    """Put the samples of an epoch in one order, whatever the layout."""
    batches = list(batches)
    columns = {n: np.concatenate([dense(batch[n]) for batch in batches]) for n in batches[0]}
    order = np.lexsort(columns["at"].reshape(len(columns["at"]), -1).T)
    return {name: values[order] for name, values in columns.items()}


def epoch(ds, **options):
    return ds.batches(7, shuffle=True, row_index="at", **options)


def assert_alike(found, expected):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert_same(found[name], values)


def test_from_a_service_directly_and_as_a_store(field, bucket):
    paths, options, sample = field
    expected = by_place(epoch(sample(chunkflow.open_dataset(paths, **options))))
    urls, store = list(map(bucket.upload, paths)), f"{bucket.url}/store.zarr"
    remote = chunkflow.open_dataset(urls, **options, **bucket.access)
    assert_alike(by_place(epoch(sample(remote))), expected)
    chunkflow.convert(urls, store, **options, **bucket.access)
    assert chunkflow.verify(store, urls, **bucket.access).problems == []
    stored = chunkflow.open_dataset(store, decode="decode" in options, **bucket.access)
    assert_alike(by_place(epoch(sample(stored))), expected)


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with Client(n_workers=2, threads_per_worker=1, set_as_default=False, **options) as client:
        yield client


def test_on_a_cluster(field, client, target):
    paths, options, sample = field
    ds = sample(chunkflow.open_dataset(paths, **options))
    for extra in ({}, {"transform": dict, "dense": True}):
        loaders = (epoch(ds, shuffle_window=3, client=own, **extra) for own in (client, None))
        for found, expected in zip(*loaders, strict=True):
            assert_alike(by_place([found]), by_place([expected]))
    assert sum(ds.map_partitions(lambda part: next(iter(part.values())).shape[0], client)) == len(
        ds
    )
    mixing = {"shuffle": "obs/id" in ds}
    chunkflow.convert(paths, target, client=client, **options, **mixing)
    assert chunkflow.verify(target, paths, client=client).problems == []


@pytest.mark.extras
@pytest.mark.filterwarnings(
    "ignore:This DataLoader will create",
    "ignore:.*multi-threaded.*fork:DeprecationWarning",
    "ignore:Sparse (CSR tensor support|invariant checks)",
)
def test_in_the_workers_of_two_ranks(field):
    needs("torch")
    import torch

    paths, options, sample = field
    ds = sample(chunkflow.open_dataset(paths, **options))
    expected, found = by_place(epoch(ds)), []
    for rank in range(2):
        for batch in epoch(ds, rank=rank, world_size=2).to_dataloader(2):
            assert "X" not in batch or batch["X"].layout == torch.sparse_csr
            tensors = {name: own for name, own in batch.items() if torch.is_tensor(own)}
            found.append({name: own.to_dense().numpy() for name, own in tensors.items()})
    for name, values in by_place(found).items():
        assert_same(values, expected[name].view(values.dtype))
    (row,) = torch.utils.data.DataLoader(ds.subset([3, 1]).to_torch(), 2)
    assert len(row[ds.columns[0]]) == 2


@pytest.mark.extras
def test_sparse_tensors_of_tensorflow(tmp_path):
    needs("tensorflow")
    import tensorflow as tf

    own = make_cells()
    ds = chunkflow.open_dataset(write_cells(tmp_path / "c.h5ad", own), columns="X", decode=True)
    batches = [tf.sparse.to_dense(batch["X"]) for batch in ds.batches(25).to_tensorflow()]
    assert_same(np.vstack(batches), dense(own.X))
