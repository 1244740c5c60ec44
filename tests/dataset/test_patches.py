"""Patches against NumPy's slices and xarray's."""

import ast
import pickle
import re
from collections import Counter
from itertools import islice, product

import numpy as np
import pytest
import xarray

import chunkflow
from chunkflow import BudgetError, ChunkflowWarning, UnknownNameError, UsageError
from chunkflow.plans import patches as plans
from tests.helpers import assert_same, joined, smallest_budget, write_hdf5
from tests.science import cut, write_month, write_volume, xarrays

SHAPE = (8, 16, 16)


def starts(length, size, step):
    return sorted({*range(0, length - size, step), length - size})


def grid(lengths, sizes, steps=None):
    return list(map(list, product(*map(starts, lengths, sizes, sizes if steps is None else steps))))


@pytest.fixture
def volume(tmp_path):
    arrays = write_volume(path := tmp_path / "volume.h5", chunks=(5, 16, 16), compression="gzip")
    return chunkflow.open_dataset(path), arrays


def assert_cut(batch, arrays, shape=SHAPE):
    for name, values in arrays.items():
        assert_same(batch[name], cut(values, batch["at"], shape))


LAYOUTS = {
    "contiguous": {},
    "plain chunks": {"chunks": (7, 9, 41)},
    "gzip": {"chunks": (16, 32, 32), "compression": "gzip", "shuffle": True},
    "lzf": {"chunks": (4, 4, 4), "compression": "lzf"},
}


@pytest.mark.parametrize("layout", [*LAYOUTS, "store", "plain store"])
@pytest.mark.parametrize("step", [None, (3, 16, 7), 20])
def test_patches_are_slices_in_c_order_and_the_last_ends_at_the_edge(tmp_path, layout, step):
    arrays = write_volume(path := tmp_path / "v.h5", **LAYOUTS.get(layout, {}))
    if "store" in layout:
        options = {"compression": "lz4" if layout == "store" else "none", "shards": (32, 32, 32)}
        path = chunkflow.convert(path, tmp_path / "v.zarr", chunks=(16, 32, 32), **options).target
    patches = chunkflow.open_dataset(path).patches(SHAPE, step)
    corners = grid((20, 33, 41), SHAPE, step and np.broadcast_to(step, 3))
    batch = joined(patches.batches(5, row_index="at"))
    assert batch["at"].tolist() == corners
    assert_cut(batch, arrays)
    shuffled = joined(patches.batches(5, shuffle=True, row_index="at"))
    assert corners == sorted(shuffled["at"].tolist()) != shuffled["at"].tolist()
    assert_cut(shuffled, arrays)
    assert_same(patches.take([4, 0, 4])["raw"], batch["raw"][[4, 0, 4]])
    assert_same(patches["raw"][1:, 2].compute(), batch["raw"][1:, 2])
    assert_same(joined(part.load() for part in patches.partitions(3))["raw"], batch["raw"])


@pytest.mark.parametrize("shuffle", [False, True])
def test_jitter_is_seeded_within_half_a_step_and_new_in_each_epoch(volume, shuffle):
    ds, arrays = volume
    patches = ds.patches(SHAPE, jitter=True).assign(number=np.arange(27))

    def epochs(seed):
        loader = patches.batches(4, shuffle, seed, row_index="at")
        found = [joined(loader) for _ in range(12)]
        for batch in found:
            assert_cut(batch, arrays)
        return np.array([batch["at"][np.argsort(batch["number"])] for batch in found])

    corners = epochs(1)
    moves = corners - grid((20, 33, 41), SHAPE)
    assert np.abs(moves).max(axis=(0, 1)).tolist() == [4, 8, 8]
    assert len({own.tobytes() for own in corners}) == 12
    assert corners.tolist() == epochs(1).tolist() != epochs(2).tolist()


def test_a_jittered_epoch_resumes_on_other_ranks_and_after_pickling(volume):
    ds, _ = volume
    patches = ds.patches(SHAPE, 4, jitter=True)
    options = {"shuffle": True, "row_index": "at", "shuffle_window": 3}
    whole = joined(patches.batches(7, **options))["at"].tolist()
    given = joined(islice(loader := patches.batches(7, **options), 5))["at"].tolist()
    again = pickle.loads(pickle.dumps(patches)).batches(7, **options)
    again.load_state_dict(state := loader.state_dict())
    assert given + joined(again)["at"].tolist() == whole
    for rank in range(3):
        (own := patches.batches(7, rank=rank, world_size=3, **options)).load_state_dict(state)
        given += joined(own)["at"].tolist()
    assert sorted(given) == sorted(whole)
    with pytest.raises(UsageError, match="other data"):
        ds.patches(SHAPE, 4).batches(7, **options).load_state_dict(state)


def test_the_order_of_very_many_patches_is_worked_out_and_the_same(volume, monkeypatch):
    ds, _ = volume
    both = chunkflow.concat([ds.patches((4, 5, 6)), ds.patches((4, 5, 6), 7)], shares=[1, 3])
    loader = both.batches(50, shuffle=True, row_index="at")
    monkeypatch.setattr(plans, "_MOST_SPELLED_OUT", 0)
    lazy = both.batches(50, shuffle=True, row_index="at")
    assert_same(joined(lazy)["at"], joined(loader)["at"])


@pytest.mark.parametrize(
    ("raw", "axes", "opening"),
    [
        ((20, 33, 41, 2), None, {}),
        ((20, 33, 41, 2), (-4, -3, -2), {}),
        ((2, 20, 33, 41), (-3, -2, -1), {"stack": True}),
        ((2, 20, 33, 41), (2, 3, 4), {"stack": True}),
        ((20, 20, 33, 41), (-3, -2, -1), {}),
    ],
)
def test_channels_come_whole_and_a_label_is_cut_with_its_image(tmp_path, raw, axes, opening):
    random = np.random.default_rng(0)
    arrays = {"raw": random.random(raw, "f4"), "label": random.integers(0, 9, (20, 33, 41))}
    ds = chunkflow.open_dataset(write_hdf5(tmp_path / "v.h5", arrays), **opening)
    batch = joined(ds.patches(SHAPE, axes=axes).batches(4, shuffle=True, row_index="at"))
    assert sorted(batch["at"].tolist()) == grid((20, 33, 41), SHAPE)
    if raw[-1] != 2:
        batch["raw"], arrays["raw"] = (
            np.moveaxis(batch["raw"], 1, -1),
            np.moveaxis(arrays["raw"], 0, -1),
        )
    assert_cut(batch, arrays)


def test_channels_first_beside_a_label_are_told_to_stack(tmp_path):
    path = write_hdf5(
        tmp_path / "v.h5", {"raw": np.ones((2, 5, 6, 7)), "label": np.ones((5, 6, 7))}
    )
    with pytest.raises(UsageError, match="channels first, give stack=True"):
        chunkflow.open_dataset(path)


def test_patches_of_single_images_have_their_labels_and_names(tmp_path):
    images, labels = np.random.default_rng(0).random((9, 12, 12)), np.arange(9)
    names = np.array([b"x" * n for n in labels], object)
    path = write_hdf5(tmp_path / "i.h5", {"x": images, "y": labels, "name": names})
    store = chunkflow.convert(path, tmp_path / "i.zarr").target
    some, _ = chunkflow.open_dataset(store).split([0.6, 0.4])
    batch = joined(some.patches((1, 8, 8)).batches(3, shuffle=True, row_index="at"))
    assert len(batch["y"]) == 4 * len(some)
    assert_same(batch["x"], cut(images, batch["at"], (1, 8, 8)))
    assert batch["y"].tolist() == batch["at"][:, :1].tolist()
    assert [len(name) for (name,) in batch["name"]] == batch["at"][:, 0].tolist()


def test_dimensions_by_name_cut_coordinates_and_run_across_months(tmp_path):
    paths = [write_month(tmp_path / f"{month}.nc", month) for month in (1, 2, 3)]
    ds, expected = chunkflow.open_dataset(paths, decode=True), xarrays(paths)
    sides = {"lon": 5, "time": 4, "lat": 4}
    patches = ds.patches(sides, step={"time": 3}, jitter=True)
    batch = joined(patches.batches(8, shuffle=True, row_index="at"))
    assert set(batch) == {"t2m", "time", "lat", "lon", "land", "at"}
    for number, corner in enumerate(batch["at"]):
        box = expected.isel({n: slice(a, a + sides[n]) for n, a in zip(sides, corner, strict=True)})
        for name in box.variables:
            assert_same(batch[name][number], box[name].values)
    assert patches.to_xarray()["t2m"].dims == ("patch", "time", "lat", "lon")
    assert ds.patches({"lat": 4}).take([0])["t2m"].shape == (1, 18, 4, 12)
    assert ds.patches((4, 5), axes=("lat", "lon")).take([0])["lon"].shape == (1, 5)
    assert_same(ds.patches((4, 4, 5)).take([1])["lon"][0], expected.lon.values[5:10])


def test_no_patch_spans_a_gap_or_two_datasets(volume):
    ds, arrays = volume
    with pytest.warns(ChunkflowWarning, match="No patch has 2 rows"):
        patches = ds.subset([*range(2), *range(3, 9), *range(12, 16)]).patches((4, 33, 41))
    assert joined(patches.batches(2, row_index="at"))["at"][:, 0].tolist() == [3, 5, 12]
    twice = chunkflow.concat([ds, ds]).patches((16, 33, 41))
    assert_same(twice.take(slice(None))["raw"], cut(arrays["raw"], [[0], [4]] * 2, [16]))


def test_volumes_of_many_shapes_are_joined_by_their_patches(tmp_path):
    paths = [tmp_path / f"{number}.h5" for number in range(40)]
    volumes = [write_volume(p, (8 + n, 40 - n // 2, 16 + n % 5), n) for n, p in enumerate(paths)]
    with pytest.raises(UsageError, match="join their patches"):
        chunkflow.concat(map(chunkflow.open_dataset, paths[:3]))
    parts = [chunkflow.open_dataset(path).patches(SHAPE, jitter=True) for path in paths]
    every = chunkflow.concat(parts, source_index="volume")
    batch = joined(every.batches(16, shuffle=True, row_index="at"))
    assert Counter(batch["volume"].tolist()) == dict(enumerate(map(len, parts)))
    for number, arrays in enumerate(volumes):
        assert_cut({name: own[batch["volume"] == number] for name, own in batch.items()}, arrays)
    parts[17].close()
    with pytest.raises(UsageError, match=r"17\.h5 is closed"):
        every.take([0])


def test_subsets_weights_and_balance_favour_the_foreground(tmp_path):
    label = np.zeros((32, 32, 32), np.uint8)
    label[3, 20, 9] = label[30, 1, 1] = 1
    patches = chunkflow.open_dataset(write_hdf5(tmp_path / "v.h5", {"label": label})).patches(
        (4, 4, 4)
    )
    is_marked = patches["label"].any(axis=(1, 2, 3)).compute()

    def marked(dataset, **options):
        return joined(dataset.batches(16, True, **options))["label"].any(axis=(1, 2, 3)).sum()

    assert marked(patches) == marked(patches.subset(is_marked)) == 2
    assert marked(patches.subset(np.flatnonzero(is_marked).repeat(9))) == 18
    assert abs(marked(patches, balance=is_marked) - 256) <= 2
    assert (
        marked(patches, weights=is_marked)
        == marked(patches.assign(w=is_marked), weights="w")
        == 512
    )
    first, second = patches.assign(n=np.arange(512)).split([0.5, 0.5], by="chunk")
    assert sorted([*first["n"].compute(), *second["n"].compute()]) == list(range(512))


@pytest.mark.parametrize("chunks", [(32, 32, 32), (25, 40, 56), (1, 192, 192)])
def test_a_tiled_epoch_decodes_a_chunk_at_most_twice_and_mixes_places(tmp_path, chunks):
    raw = np.broadcast_to(np.arange(192, dtype="u1"), (200, 192, 192))
    path = write_hdf5(tmp_path / "v.h5", {"raw": raw}, chunks=chunks, compression="gzip")
    ds = chunkflow.open_dataset(path, memory_budget="12MiB")
    batches = list(ds.patches((32, 32, 32)).batches(8, True, cache=False, row_index="at"))
    assert ds.stats.decodes <= 2 * np.prod(-(np.array(raw.shape) // -np.array(chunks)))
    assert np.mean([np.ptp(batch["at"], axis=0).max() for batch in batches]) > 96


def test_the_chunks_that_explain_and_a_small_budget_advise_mend_both(tmp_path):
    raw = np.random.default_rng(0).integers(0, 4, (64, 256, 256), np.uint8)
    path = write_hdf5(tmp_path / "v.h5", {"raw": raw}, chunks=(4, 256, 256), compression="gzip")

    def loader(source, budget="64MiB"):
        return (
            chunkflow.open_dataset(source, memory_budget=budget).patches((32,) * 3).batches(2, True)
        )

    advice = re.search(r"Convert with chunks=(.*)\.", repr(loader(path).explain()))[1]
    with pytest.raises(BudgetError, match=re.escape(advice)) as error:
        loader(path, "1MiB")
    assert len(list(loader(path, smallest_budget(error)))) == 64
    store = chunkflow.convert(path, tmp_path / "v.zarr", chunks=ast.literal_eval(advice)).target
    assert loader(store).explain().chunks is None
    assert loader(store).explain().hit_rate == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shape": (8, 34)}, "patch of 34 along axis 1 is larger than .* which has 33"),
        ({"shape": (21,)}, "patch of 21 along axis 0 is larger"),
        ({"shape": (2, 2, 2, 2)}, "does not fit 'raw'"),
        ({"shape": (2, 0)}, "Each side of a patch must be"),
        ({"shape": (2, 2.5)}, "Each side of a patch must be"),
        ({"shape": ()}, "Give some sides"),
        ({"shape": (2, 2), "axes": (1,)}, "cannot have the axes"),
        ({"shape": (2, 2), "axes": (1, -2)}, "one axis twice"),
        ({"shape": (2, 2), "step": (1,)}, "Give one for each side"),
        ({"shape": (2, 2), "step": -1}, "Each step must be"),
        ({"shape": (2, 2), "step": {"z": 1}}, "step has 'z'"),
        ({"shape": {"z": 2}}, "no named dimensions"),
        ({"shape": {"z": 2}, "axes": [0]}, "Leave out axes"),
    ],
)
def test_a_wrong_patch_is_explained(volume, arguments, message):
    with pytest.raises(UsageError, match=message):
        volume[0].patches(**arguments)


def test_what_cannot_be_cut_is_explained(tmp_path, volume):
    ds, _ = volume
    path = write_hdf5(tmp_path / "half.h5", {"a": np.ones((4, 8, 8)), "b": np.ones((4, 4, 4))})
    with pytest.raises(UsageError, match="one box cannot cut both"):
        chunkflow.open_dataset(path).patches((2, 2, 2))
    assert len(chunkflow.open_dataset(path, columns="a").patches((2, 2, 2))) == 32
    with pytest.raises(UsageError, match="patches already"):
        ds.patches(SHAPE).sequences(2)
    with pytest.raises(UsageError, match="a side of 1"):
        ds.subset([0, 2]).patches((4, 4), axes=(1, 2))
    with pytest.raises(UsageError, match="of rows, to patches"):
        chunkflow.concat([ds.patches((33, 41), axes=(1, 2)), ds])
    store = chunkflow.convert(path, tmp_path / "s.zarr", shuffle=True).target
    with pytest.raises(UsageError, match="form no patches"):
        chunkflow.open_dataset(store, columns="a").patches((2, 2))
    xarray.Dataset({"v": (("y", "x"), np.ones((4, 4)))}).to_netcdf(tmp_path / "g.nc")
    with pytest.raises(UnknownNameError, match="Did you mean 'x'"):
        chunkflow.open_dataset(tmp_path / "g.nc").patches({"X": 2})


def cut_up(tmp_path, shapes, *arguments, stack=False, **options):
    arrays = {name: np.arange(np.prod(shape)).reshape(shape) for name, shape in shapes.items()}
    ds = chunkflow.open_dataset(write_hdf5(tmp_path / "cut.h5", arrays), stack=stack)
    return arrays, ds.patches(*arguments, **options).take([-1])


def test_a_mask_without_channels_is_cut_with_its_image(tmp_path):
    shapes = {"image": (5, 3, 8, 8), "mask": (5, 8, 8), "classes": (5, 8)}
    arrays, batch = cut_up(tmp_path, shapes, (1, 4, 4), axes=(0, 2, 3))
    assert_same(batch["image"][0], arrays["image"][4:, :, 4:, 4:])
    assert_same(batch["mask"][0], arrays["mask"][4:, 4:, 4:])
    assert_same(batch["classes"][0], arrays["classes"][4:])


def test_a_length_that_agrees_by_chance_is_not_cut(tmp_path):
    arrays, batch = cut_up(tmp_path, {"image": (5, 8, 8), "classes": (5, 8)}, (1, 4, 4))
    assert_same(batch["classes"][0], arrays["classes"][4:])


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ({"raw": (8, 8, 8, 3), "label": (8, 8, 7)}, {}),
        ({"raw": (3, 8, 8, 8), "label": (4, 4, 4)}, {"stack": True, "axes": (-3, -2, -1)}),
    ],
)
def test_a_label_of_another_size_is_refused_beside_channels_too(tmp_path, shapes, options):
    with pytest.raises(chunkflow.UsageError, match="one box cannot cut both"):
        cut_up(tmp_path, shapes, (4, 4, 4), **options)
