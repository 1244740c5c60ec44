"""A Dask cluster on loopback that talks TLS alone."""

import pickle

import pytest
import zarr
from distributed import Client, LocalCluster, Security

import chunkflow
from chunkflow import ChunkflowError
from tests.helpers import assert_rows, flat, ids, run_python

pytestmark = pytest.mark.slow


def test_certificates_go_wherever_the_client_does(hdf5, data, target, tmp_path):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    security = Security.temporary()
    with (
        LocalCluster(
            n_workers=1, processes=False, protocol="tls://", security=security, **options
        ) as cluster,
        Client(address := cluster.scheduler_address, security=security) as client,
    ):
        chunkflow.convert(hdf5, target, client=client)
        assert_rows(zarr.open_group(target), data, ...)
        loader = chunkflow.open_dataset(target, columns="id").batches(500, client=client)
        assert flat(ids(loader)) == list(range(1003))

        (file := tmp_path / "loader").write_bytes(pickle.dumps(loader))  # as for a DataLoader
        script = f"import pickle; print(len(list(pickle.load(open({str(file)!r}, 'rb')))))"
        result = run_python("-c", script)
        assert result.stdout == "3\n", result.stderr
        with pytest.raises(ChunkflowError, match=r"settings for TLS .* security="):
            chunkflow.verify(target, client=address)
