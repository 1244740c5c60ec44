"""The real TensorFlow and Keras."""

import json
import os
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice

import h5py
import numpy as np
import pytest

import chunkflow
from chunkflow import ChunkflowError
from tests.helpers import ROOT, assert_rows, flat, ids, joined, needs, run_python

needs("tensorflow")

pytestmark = [
    pytest.mark.extras,
    pytest.mark.filterwarnings("ignore::DeprecationWarning:(keras|tensorflow|gast)"),
]


@pytest.fixture
def tf():
    """Imported late, so that no test forks a process in which its threads run."""
    import tensorflow

    return tensorflow


def test_a_dataset_has_its_signature_its_length_and_a_new_order_in_each_pass(tf, ds, data):
    dataset, numpy = ds.batches(96, True).to_tensorflow(), ds.batches(96, True)
    assert dataset.cardinality() == 11
    assert dataset.element_spec["x"] == tf.TensorSpec((None, 4, 8), tf.float32)
    for _ in range(2):
        assert_rows(joined(dataset.as_numpy_iterator()), data, flat(ids(numpy)))
    even = ds.batches(96, drop_last=True, rank=1, world_size=2, dtypes="float32").to_tensorflow()
    assert even.element_spec["id"] == tf.TensorSpec((96,), tf.float32)
    assert len(list(even)) == even.cardinality() == 5


def test_keras_fits_one_whole_epoch_after_another(tf, ds):
    seen = []

    def transform(batch):
        seen.append(batch["id"].tolist())
        return [batch["x"][:, 0], batch["x"][:, 1]], batch["x"][:, :2].sum((1, 2))

    loader, numpy = ds.batches(96, True, transform=transform), ds.batches(96, True)
    inputs = [tf.keras.Input((8,)), tf.keras.Input((8,))]
    model = tf.keras.Model(inputs, tf.keras.layers.Dense(1)(tf.keras.layers.concatenate(inputs)))
    model.compile(tf.keras.optimizers.SGD(0.05), "mse")
    dataset = loader.to_tensorflow()
    seen.clear()
    losses = model.fit(dataset, epochs=3, shuffle=False, verbose=0).history["loss"]
    assert losses[2] < losses[0] / 3
    assert sorted(seen) == sorted(ids(numpy) + ids(numpy) + ids(numpy))
    assert loader.epoch == 3


def test_strings_and_ragged_rows(tf, tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["text"], file["fixed"] = [b"a", b"\xe9", b""], np.array([b"x", b"yz", b""])
        file.create_dataset("ragged", (3, 1), h5py.vlen_dtype("i4"))[1, 0] = [4, 5]
    first, last = chunkflow.open_dataset(tmp_path / "in.h5").batches(2).to_tensorflow()
    assert first["text"].numpy().tolist() == [b"a", b"\xe9"]
    assert first["fixed"].numpy().tolist() == [b"x", b"yz"]
    assert (first["ragged"].to_list(), last["ragged"].to_list()) == ([[[]], [[4, 5]]], [[[]]])
    lists = chunkflow.open_dataset(tmp_path / "in.h5").batches(
        2, transform=lambda b: list(b["fixed"])
    )
    assert [batch.numpy().tolist() for batch in lists.to_tensorflow()] == [[b"x", b"yz"], [b""]]


def test_a_transform_with_varying_shapes_takes_a_signature(tf, ds):
    loader = ds.batches(500, transform=lambda batch: np.zeros((1, batch["id"][0])))
    dataset = loader.to_tensorflow(tf.TensorSpec((1, None), tf.float64))
    assert [batch.shape[1] for batch in dataset] == [0, 500, 1000]


def test_a_position_within_an_epoch_is_neither_given_nor_taken(tf, ds):
    loader, other = ds.batches(200), ds.batches(200)
    list(loader.to_tensorflow().prefetch(8))
    with pytest.raises(ChunkflowError, match="reads ahead"):
        loader.state_dict()
    list(islice(other, 3))
    loader.load_state_dict(other.state_dict())
    with pytest.raises(ChunkflowError, match="within an epoch"):
        loader.to_tensorflow()
    other.set_epoch(0)
    list(islice(other, 6))
    loader.load_state_dict(other.state_dict())
    assert (len(list(loader.to_tensorflow())), loader.epoch) == (6, 2)


def test_the_piano_roll_example_trains():
    result = run_python(ROOT / "examples" / "train_pianoroll.py")
    assert result.returncode == 0, result.stderr
    first, _, last = map(float, re.findall(r"loss (\S+)", result.stdout))
    assert last < first / 2


def test_keras_on_two_workers_fits_every_row_once_however_they_are_divided(store):
    with ExitStack() as stack:
        free = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in free]}

    def run(index):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        script = ROOT / "tests/frameworks/keras_runs.py"
        result = run_python(script, store, env=os.environ | {"TF_CONFIG": config})
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    with ThreadPoolExecutor(2) as threads:
        workers = list(threads.map(run, range(2)))
    for first, second in zip(*workers, strict=True):
        assert list(map(len, first)) == list(map(len, second))
        orders = [flat(own + other) for own, other in zip(first, second, strict=True)]
        assert list(map(sorted, orders)) == 2 * [list(range(1003))]
        assert orders[0] != orders[1]
