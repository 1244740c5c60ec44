"""Source numbers, attributes as columns, and rows with their neighbours."""

import pickle

import h5py
import numpy as np
import pytest

import chunkflow
from chunkflow import SourceError, UnknownNameError, UsageError
from tests.helpers import assert_same, joined, run_command, write_hdf5
from tests.science import write_episodes

LENGTHS = (5, 3, 7)
EPISODE = np.repeat(range(3), LENGTHS)
ATTRIBUTES = ["@task", "step", "@label", "action@gain"]


def write_recordings(folder):
    with h5py.File(write_episodes(folder / "all.hdf5")) as file:
        for number in range(3):
            with h5py.File(folder / f"{number}.h5", "w") as own:
                own.attrs.update((demo := file[f"data/demo_{number}"]).attrs)
                for name in demo:
                    file.copy(demo[name], own)
    return sorted(folder.glob("*.h5"))


def open_as(way, folder, **options):
    paths, store, mixing = write_recordings(folder), folder / "s.zarr", "shuffled" in way
    if way == "files":
        return chunkflow.open_dataset(paths, **options)
    if way == "groups":
        return chunkflow.open_dataset(folder / "all.hdf5", "data/demo_*", **options)
    if "files" in way:
        return chunkflow.open_dataset(
            chunkflow.convert(paths, store, shuffle=mixing).target, **options
        )
    gather = {"gather": "data/demo_*", "gather_as": "episodes", "shuffle": mixing}
    chunkflow.convert(folder / "all.hdf5", store, **gather)
    return chunkflow.open_dataset(store, "data", **options)


STORES = [f"{kind}store of {parts}" for kind in ("", "shuffled ") for parts in ("files", "groups")]


@pytest.mark.parametrize("way", ["files", "groups", *STORES])
def test_each_row_has_the_attributes_of_its_file_or_episode(tmp_path, way):
    ds = open_as(way, tmp_path, columns=ATTRIBUTES, source_index="file")
    assert ds.columns == [*ATTRIBUTES, "file"]
    batch = joined(pickle.loads(pickle.dumps(ds)).batches(4, shuffle=True))
    own = EPISODE[batch["step"]]
    assert batch["@task"].tolist() == [f"task {number}" for number in own]
    assert_same(batch["@label"], own % 2)
    assert_same(batch["action@gain"], own / 2)
    assert_same(batch["file"], own * ("files" in way))


def test_stacked_sources_and_joined_stores_have_their_attributes(tmp_path):
    for number in range(2):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file["x"], file["a@b"] = np.ones(3), np.ones(3)
            file.attrs.update(
                size=[1, 2.5][number], place=[number, 7], name=np.bytes_("é".encode())
            )
    columns = ["@size", "@place", "@name"]
    batch = chunkflow.open_dataset(tmp_path / "*.h5", columns=columns, stack=True).take([0, 1])
    assert [batch[name].tolist() for name in columns] == [[1, 2.5], [[0, 7], [1, 7]], ["é", "é"]]
    assert chunkflow.open_dataset(tmp_path / "0.h5", columns="a@b").take([0])["a@b"] == [1]
    stores = [tmp_path / "a.zarr", tmp_path / "b.zarr"]
    for store, lengths in zip(stores, [(1, 2), (2, 1, 1)], strict=True):
        path = write_episodes(tmp_path / "e.hdf5", lengths)
        chunkflow.convert(path, store, gather="data/demo_*", gather_as="episodes")
    chunkflow.convert(stores, tmp_path / "both.zarr")
    with pytest.raises(SourceError, match="Open those stores as a list"):
        chunkflow.open_dataset(tmp_path / "both.zarr", "data", "@label")
    both = chunkflow.open_dataset(stores, "data", "@label")
    assert both.take(slice(None))["@label"].tolist() == [0, 1, 1, 0, 0, 1, 0]


def test_an_attribute_that_makes_no_column_is_explained(tmp_path):
    paths = write_recordings(tmp_path)
    with pytest.raises(UnknownNameError, match="Did you mean 'label'"):
        chunkflow.open_dataset(paths, columns=["step", "@Label"])
    with h5py.File(paths[1], "a") as file:
        del file.attrs["task"]
        file.attrs["label"] = "one"
    with pytest.raises(UnknownNameError, match=r"1\.h5 matches 'task'"):
        chunkflow.open_dataset(paths, columns=["step", "@task"])
    with pytest.raises(SourceError, match=r"Find it in ds\.sources"):
        chunkflow.open_dataset(paths, columns=["step", "@label"])
    assert [own.attrs["label"] for own in chunkflow.open_dataset(paths).sources] == [0, "one", 0]
    with pytest.raises(UsageError, match="a name that no column has"):
        chunkflow.open_dataset(paths, source_index="step")


def test_a_store_keeps_the_source_index(tmp_path, target):
    paths = write_recordings(tmp_path)
    result = run_command(
        "convert", *paths, target, "--concat", "--source-index", "file", "--shuffle"
    )
    assert result.exit_code == 0
    batch = chunkflow.open_dataset(target).take(slice(None))
    assert_same(batch["file"], EPISODE[batch["step"]])
    assert chunkflow.verify(target, paths)


def neighbours(offsets, episodes=EPISODE):
    """For each row, those rows with the edge repeated, and whether each is there."""
    rows = np.arange(len(episodes))[:, None] + offsets
    ends = [np.searchsorted(episodes, episodes, side)[:, None] for side in ("left", "right")]
    return rows.clip(ends[0], ends[1] - 1), (rows >= ends[0]) & (rows < ends[1])


@pytest.mark.parametrize("way", ["files", "groups", "store of files", "store of groups"])
@pytest.mark.parametrize("pad", [False, True])
def test_offsets_never_cross_an_episode(tmp_path, way, pad):
    ds = open_as(way, tmp_path, source_index="file").assign(
        row=np.arange(15), name=list("abcdefghijklmno")
    )
    offsets = {"step": [-1, 0], "action": range(3), "name": [1]}
    samples = ds.sequences(offsets=offsets, pad=pad, group="file")
    found = {name: neighbours(list(own)) for name, own in offsets.items()}
    kept = np.flatnonzero(pad | np.hstack([mask for _, mask in found.values()]).all(axis=1))
    whole = ds.take(slice(None))
    for batch in samples.take(slice(None)), joined(samples.batches(4, shuffle=True)):
        assert sorted(batch["row"]) == kept.tolist()
        for name, (rows, mask) in found.items():
            assert_same(batch[name], whole[name][rows[batch["row"]]])
            assert f"{name}_mask" in batch if pad else f"{name}_mask" not in batch
            assert not pad or batch[f"{name}_mask"].tolist() == mask[batch["row"]].tolist()
    assert_same(samples["action"].compute(), whole["action"][found["action"][0][kept]])
    assert samples.to_xarray()["action"].shape == (len(kept), 3, 2)


def test_padded_sequences_keep_the_short_runs(tmp_path):
    runs = open_as("groups", tmp_path, columns="step").sequences(4, step=4, pad=True)
    batch = joined(runs.batches(2, row_index="first"))
    assert batch["first"].tolist() == [0, 4, 5, 8, 12]
    rows, mask = neighbours(range(4))
    assert_same(batch["step"], rows[batch["first"]])
    assert_same(batch["step_mask"], mask[batch["first"]])


def test_neighbours_cross_chunks_and_go_with_ragged_rows_and_concat(ds, data, target):
    near = ds.subset(slice(5, 900)).sequences(offsets={"x": [-20, 0, 31]}, step=3)
    batch = joined(chunkflow.concat([near, near]).batches(64, shuffle=True, weights="id"))
    assert set(batch["id"]) <= set(range(25, 869, 3))
    assert_same(batch["x"], data["x"][batch["id"][:, None] + [-20, 0, 31]])
    with chunkflow.Writer(target) as writer:
        writer.append({"words": [np.arange(length) + 1 for length in (2, 0, 3)]})
    pairs = chunkflow.open_dataset(target).sequences(offsets={"words": [0, 1]})
    (batch,) = pairs.batches(2, pad=0)
    assert batch["words"].tolist() == [[[1, 2, 0], [0, 0, 0]], [[0, 0, 0], [1, 2, 3]]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either a length or offsets"),
        ({"length": 2, "offsets": {"x": [0]}}, "either a length or offsets"),
        ({"offsets": [0, 1]}, "a dict by column"),
        ({"offsets": {"x": []}}, "Give some whole numbers"),
        ({"offsets": {"x": [0.5]}}, "Give some whole numbers"),
        ({"offsets": {"x": 3}}, "Give some whole numbers"),
        ({"offsets": {"x": [2000]}}, "or pad=True"),
        ({"length": 2, "pad": 0}, "True or False"),
    ],
)
def test_wrong_offsets_are_explained(ds, arguments, message):
    with pytest.raises(UsageError, match=message):
        ds.sequences(**arguments)


def test_a_row_that_comes_twice_has_no_one_neighbourhood(ds):
    with pytest.raises(UsageError, match="more than once"):
        ds.subset([1, 2, 3, 2]).sequences(offsets={"id": [0, 1]}, pad=True)
    swapped = ds.subset([7, 8, 1, 2]).sequences(offsets={"id": [1]}, pad=True)
    assert swapped.take(slice(None))["id"].tolist() == [[8], [8], [2], [2]]


def test_a_join_of_joins_refuses_the_attributes_of_its_files(tmp_path):
    files = [write_hdf5(tmp_path / f"{n}.h5", {"x": np.full(2, n)}) for n in range(3)]
    for number, path in enumerate(files):
        with h5py.File(path, "a") as file:
            file.attrs["label"] = number
    stores = [tmp_path / "a.zarr", tmp_path / "b.zarr"]
    chunkflow.convert(files[:2], stores[0])
    chunkflow.convert(files[2:], stores[1])
    chunkflow.convert(stores, tmp_path / "both.zarr")
    with pytest.raises(chunkflow.SourceError, match="Open those stores as a list"):
        chunkflow.open_dataset(tmp_path / "both.zarr", columns=["x", "@label"])
    batch = chunkflow.open_dataset(stores, columns=["x", "@label"]).take(slice(None))
    assert batch["@label"].tolist() == batch["x"].tolist() == [0, 0, 1, 1, 2, 2]
