"""`augment`, `pad`, `bucket` and `steps`, each by itself."""

import json
from itertools import islice

import numpy as np
import pytest

import chunkflow
from chunkflow import ChunkflowError, ChunkflowWarning, UnknownNameError, UsageError
from tests.helpers import assert_same, flat, ids

LENGTHS = np.random.default_rng(0).lognormal(3, 0.6, 4000).astype(int)


@pytest.fixture(scope="module")
def ragged(tmp_path_factory):
    path = tmp_path_factory.mktemp("ragged") / "in.zarr"
    schema = {"tokens": ("uint16", (None,)), "boxes": ("float32", (None, 2))}
    with chunkflow.Writer(path, schema=schema | {"id": int, "text": str}, chunks=50) as writer:
        writer.append(
            {
                "id": np.arange(len(LENGTHS)),
                "tokens": [np.arange(length, dtype="uint16") + 300 for length in LENGTHS],
                "boxes": [np.ones((length % 3, 2), "float32") for length in LENGTHS],
                "text": ["a" * length for length in LENGTHS],
            }
        )
    return chunkflow.open_dataset(path)


def draws(ds, epochs=1, size=100, **options):
    loader = ds.batches(size, augment=lambda batch, rng: rng.random(), **options)
    return flat(loader for _ in range(epochs))


def test_the_generator_follows_from_the_seed_the_epoch_and_the_rows_alone(ds):
    first = draws(ds, epochs=2)
    assert len(set(first)) == 22
    assert draws(ds, epochs=2, cache=False, row_index="n") == first
    assert draws(ds.subset(slice(300, None))) == first[3:11]
    assert not set(draws(ds, seed=1)) & set(first)


def test_augment_comes_after_dtypes_and_pad_and_before_transform(ragged):
    def augment(batch, rng):
        assert batch.keys() == {"id", "tokens", "tokens_mask", "boxes", "text"}
        return {"tokens": batch["tokens"] / 2}

    options = {"pad": {"tokens": -100}, "dtypes": {"tokens": "int32"}, "augment": augment}
    found = next(iter(ragged.batches(64, transform=lambda b: b["tokens"].min(), **options)))
    assert found == -50


def test_an_augment_function_that_fails_is_named(ds):
    with pytest.raises(
        ChunkflowError, match=r"augment function raised ZeroDivision.* rows 0 to 9 "
    ):
        list(ds.batches(10, augment=lambda batch, rng: 1 / 0))
    with pytest.raises(UsageError, match="Have it return the batch"):
        list(ds.batches(10, augment=lambda batch, rng: None))


def test_rows_of_any_shape_are_padded_in_sequences_too(ragged):
    batch = next(iter(ragged.sequences(3, step=3).batches(8, pad={"boxes": np.nan, "tokens": 0})))
    lengths = LENGTHS[:24].reshape(8, 3)
    assert_same(batch["tokens_mask"].sum(axis=-1), lengths)
    assert batch["tokens"].shape == (8, 3, lengths.max())
    assert_same(batch["boxes_mask"], np.arange(2) < lengths[..., None] % 3)
    assert_same(batch["boxes"], np.where(batch["boxes_mask"][..., None], np.ones(2, "f4"), np.nan))


def test_a_batch_of_empty_rows_has_no_length(ragged):
    (batch,) = ragged.subset(np.flatnonzero(LENGTHS % 3 == 0)[:5]).batches(5, pad=0)
    assert (batch["boxes"].shape, batch["boxes_mask"].shape) == ((5, 0, 2), (5, 0))


def test_a_padded_value_that_does_not_fit_its_type_is_named(ragged):
    with pytest.raises(ChunkflowError, match="cast column 'tokens' in rows 0 to 7: 300 does not"):
        list(ragged.batches(8, pad=0, dtypes={"tokens": "uint8"}))


@pytest.mark.parametrize("column", ["tokens", "text"])
def test_buckets_spare_most_padding_and_come_in_no_order_of_length(ragged, column):
    loader = ragged.batches(32, shuffle=True, shuffle_window=30, pad=0, bucket=column)
    batches = list(loader)
    masks = [batch["tokens_mask"] for batch in batches]
    assert sum(mask.sum() for mask in masks) > 0.9 * sum(mask.size for mask in masks)
    assert sorted(flat(ids(batches))) == list(range(len(LENGTHS)))
    assert 0.3 < np.mean(np.diff([mask.shape[1] for mask in masks]) > 0) < 0.7
    assert not {*map(frozenset, ids(batches))} & {*map(frozenset, ids(loader))}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"augment": 3}, "augment must be a function"),
        ({"pad": -100}, "'tokens': -100 does not fit uint16.*wider type with dtypes="),
        ({"pad": 0.5}, "0.5 does not fit uint16"),
        ({"pad": "0"}, "Give a number"),
        ({"pad": {"text": 0}}, "'text', which is text. Only ragged arrays .*'boxes'"),
        ({"pad": 0, "row_index": "tokens_mask"}, "row_index must be a name that no column has"),
        ({"dtypes": {"tokens": "int64"}}, "dtypes cannot make int64 of 'tokens'"),
        ({"bucket": "tokens"}, "bucket has no effect on rows in order. Add shuffle=True"),
        ({"bucket": "id", "shuffle": True}, "'id', whose rows of int64 all have one length"),
        ({"steps": 0}, "steps"),
        ({"steps": 2, "batch_size": 5000, "drop_last": True}, "4,000 rows, which make no batch"),
    ],
)
def test_what_cannot_work_is_refused_when_the_loader_is_made(ragged, options, message):
    with pytest.raises(UsageError, match=message):
        ragged.batches(**{"batch_size": 8} | options)


def test_so_is_what_the_dataset_rules_out(ragged, ds):
    with pytest.raises(UsageError, match="no column has ragged rows"):
        ds.batches(8, pad=0)
    with pytest.raises(UsageError, match="bucket cannot sort sequences"):
        ragged.sequences(2).batches(8, True, bucket="tokens")
    with pytest.raises(UsageError, match="would replace the column 'boxes_mask'"):
        ragged.assign(boxes_mask=LENGTHS).batches(8, pad=0)
    with pytest.raises(UnknownNameError, match="token"):
        ragged.batches(8, pad={"token": 0})


@pytest.mark.parametrize("other", [{}, {"steps": 6}, {"steps": 5, "bucket": "tokens"}])
def test_a_state_fits_only_the_same_steps_and_bucket(ragged, other):
    state = ragged.batches(8, True, steps=5).state_dict()
    with pytest.raises(UsageError, match="another bucket or steps"):
        ragged.batches(8, True, **other).load_state_dict(state)


def test_epochs_of_some_steps_go_round_the_data(ds):
    loader, whole = ds.batches(100, steps=25), ids(ds.batches(100))
    assert len(loader) == 25
    assert ids(loader) + ids(loader) == (5 * whole)[:50]


def test_rows_that_new_ranks_cannot_share_are_named_and_the_steps_go_on(ds):
    first = ds.batches(501, steps=3)
    list(islice(first, 2))
    second = ds.batches(501, steps=3, rank=0, world_size=2)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    with pytest.warns(ChunkflowWarning, match="last rows of pass 0 cannot be divided"):
        assert ids(second) == [list(range(251))]


@pytest.mark.parametrize("options", [{"batch_size": 70}, {"batch_size": 300, "drop_last": True}])
def test_steps_go_on_with_other_batches_in_any_pass_over_the_data(ds, options):
    first, second, third = (
        ds.batches(**own, steps=4) for own in ({"batch_size": 200}, options, options)
    )
    rows = flat(flat(ids(first)) for _ in range(5))
    second.load_state_dict(first.state_dict())
    assert ids(second)[0][0] == rows[-1] + 1 == 400
    third.load_state_dict(json.loads(json.dumps(second.state_dict())))
    assert ids(third) == ids(second)


def test_buckets_leave_out_other_rows_in_each_epoch(ragged):
    ds = ragged.subset(np.unique(LENGTHS, return_index=True)[1])
    loader = ds.batches(32, shuffle=True, drop_last=True, bucket="tokens")
    assert len(ds) % 32
    assert len(set(flat(flat(ids(loader)) for _ in range(12)))) == len(ds)


def test_the_remedies_work(ragged):
    def first(ds, size=8, **options):
        return next(iter(ds.batches(size, **options)))

    assert first(ragged, pad={"tokens": -100}, dtypes={"tokens": "int32"})["tokens"].min() == -100
    assert len(first(ragged, shuffle=True, bucket="text")["id"]) == 8
    assert len(first(ragged, 4000, steps=2, drop_last=True)["id"]) == 4000
    assert "boxes_mask" in first(ragged.assign(tokens_mask=LENGTHS), pad={"boxes": 0})
