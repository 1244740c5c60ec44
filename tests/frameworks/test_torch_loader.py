"""`to_dataloader` in a plain loop, and where `to_torch` puts its tensors."""

import gc
import pickle
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest

import chunkflow
from chunkflow import ChunkflowWarning, UsageError
from tests.helpers import assert_rows, flat, ids, needs, write_hdf5

needs("torch")

import torch
from torch.utils.data import DataLoader

pytestmark = [
    pytest.mark.extras,
    pytest.mark.filterwarnings(
        "ignore:This DataLoader will create", "ignore:.*multi-threaded.*fork:DeprecationWarning"
    ),
]


def shuffled(ds, **options):
    return ds.batches(96, shuffle=True, shuffle_window=8, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 3, "persistent_workers": True},
        {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("steps", [None, 7])
def test_it_has_the_batches_of_to_torch_and_a_state_at_any_step(ds, options, steps):
    loader = shuffled(ds, steps=steps).to_dataloader(**options)
    workers = options.get("num_workers", 0)
    plain = DataLoader(shuffled(ds, steps=steps).to_torch(), batch_size=None, num_workers=workers)
    assert isinstance(loader, DataLoader)
    assert len(loader) == len(plain) == (steps or 11)
    expected = [ids(plain) for _ in range(3)]
    assert ids(loader) == expected[0]
    assert ids(islice(loader, 4)) == expected[1][:4]
    state = loader.state_dict()
    assert ids(loader) == expected[2]
    loader.load_state_dict(state)
    assert [ids(loader), ids(loader)] == [expected[1][4:], expected[2]]
    loader.set_epoch(0)
    assert ids(loader) == expected[0]


def test_a_state_goes_on_with_other_workers(ds):
    loader = shuffled(ds).to_dataloader(2)
    before = ids(islice(loader, 5))
    (other := pickle.loads(pickle.dumps(shuffled(ds).to_dataloader()))).load_state_dict(
        loader.state_dict()
    )
    assert sorted(flat(before + ids(other))) == list(range(1003))


def test_it_leaves_the_random_numbers_of_the_model_alone(ds):
    before = torch.get_rng_state()
    assert len(list(shuffled(ds).to_dataloader(1))) == 11
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 8, "shuffle": True}, "takes no batch_size, shuffle"),
        ({"collate_fn": list}, "a transform to batches"),
        ({"in_order": False}, "timing would decide"),
        ({"num_workers": -1}, "num_workers"),
    ],
)
def test_options_that_are_the_loader_s_own_are_refused(ds, options, message):
    with pytest.raises(UsageError, match=message):
        shuffled(ds).to_dataloader(**options)


def test_batches_reach_their_device_and_the_state_is_of_those_received(ds):
    loader, numpy = (
        shuffled(ds, transform=lambda b: (b["x"], "text")).to_torch("meta"),
        shuffled(ds),
    )
    for (x, text), batch in islice(zip(loader, numpy, strict=True), 3):
        assert (x.device.type, x.shape, text) == ("meta", batch["x"].shape, "text")
    assert loader.state_dict() == numpy.state_dict()
    assert ids(shuffled(ds).to_torch("cpu")) == ids(shuffled(ds))


@pytest.mark.parametrize("device", ["gpu", "cuda:99", 1.5])
def test_a_device_that_is_not_there_is_refused_at_once(ds, device):
    with pytest.raises(UsageError, match="Cannot use the device"):
        shuffled(ds).to_torch(device)


def test_workers_are_told_to_leave_the_device_to_the_loop(ds):
    with pytest.raises(UsageError, match=r"to_dataloader\(num_workers, pin_memory=True\)"):
        list(DataLoader(shuffled(ds).to_torch("meta"), batch_size=None, num_workers=1))


def test_pinning_without_cuda_is_a_warning(ds, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.warns(ChunkflowWarning, match="no effect without a CUDA device"):
        assert ids(shuffled(ds).to_torch(pin_memory=True)) == ids(shuffled(ds))


def test_wide_columns_are_written_into_memory_that_is_pinned_while_it_lasts(tmp_path, monkeypatch):
    """CUDA's calls are stood in for, so this shows which memory is pinned, and no more."""
    pinned, most = {}, []
    runtime = SimpleNamespace(
        cudaHostRegister=lambda at, nbytes, _: pinned.update({at: nbytes}),
        cudaHostUnregister=pinned.pop,
    )
    for name, value in {"is_available": True, "cudart": runtime, "check_error": None}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    data = {"id": np.arange(8192), "x": np.random.default_rng(0).random((8192, 512))}
    with chunkflow.open_dataset(write_hdf5(tmp_path / "in.h5", data), memory_budget="16MiB") as ds:
        for batch in ds.batches(64, shuffle=True).to_torch(pin_memory=True):
            assert pinned[batch["x"].data_ptr()] == batch["x"].nbytes
            assert_rows(batch, data, batch["id"])
            most.append(sum(pinned.copy().values()))
    assert max(most) <= 8 * 2**20 + 2 * batch["x"].nbytes
    del batch
    gc.collect()
    assert not pinned


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
def test_steps_go_on_with_other_batches_in_forked_workers_that_compute_a_column(ds):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def loader(size):
        batches = ds.assign(twice=ds["id"] * 2).batches(size, steps=7).to_torch()
        return StatefulDataLoader(batches, batch_size=None, num_workers=2, timeout=60)

    ds["id"].sum().compute()  # which starts Dask's own threads
    first, second = loader(64), loader(50)
    rows = flat(ids(islice(first, 3)))
    second.load_state_dict(first.state_dict())
    assert rows + flat(ids(second) + ids(second)) == list(range(3 * 64 + 11 * 50))


def test_a_trainer_that_drops_a_loaded_state_gets_a_warning(ds):
    loader = shuffled(ds).to_dataloader()
    loader.set_epoch(2)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.warns(ChunkflowWarning, match="drops the loaded state of epoch 2"):
        loader.sampler.set_epoch(0)
