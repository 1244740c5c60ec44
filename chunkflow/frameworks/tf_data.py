"""A loader as a `tf.data.Dataset`."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

import numpy as np

from chunkflow.base.errors import UsageError, needing

with needing("to_tensorflow()", "tensorflow"):
    import tensorflow as tf

from chunkflow.batches.schedule import Delivery
from chunkflow.batches.source import BatchSource
from chunkflow.frameworks.arrays import as_numbers, map_leaves
from chunkflow.model.forms import Values, encode, is_sparse_matrix, objects

_READS_AHEAD = (
    "tf.data reads ahead, so the loader does not know which batch the model has reached. Resume "
    "from an epoch's number with set_epoch, or loop over the loader itself."
)


def to_tensorflow(source: BatchSource, signature: Any) -> Any:
    _require_whole_epoch(source)
    if signature is None:
        signature = _signature(source)

    def batches() -> Iterator[Any]:
        _require_whole_epoch(source)
        with closing(source.next_pass(Delivery(_for_tensorflow))) as epoch:
            for batch in epoch:
                source.progress.lose_track(_READS_AHEAD)
                yield batch
        source.progress.lose_track(_READS_AHEAD)

    dataset = tf.data.Dataset.from_generator(batches, output_signature=signature)
    if source.rank.world_size > 1:
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        dataset = dataset.with_options(options)
        if _is_in_a_cluster():  # which cuts each batch into several steps, unknown to Keras
            return dataset
    return dataset.apply(tf.data.experimental.assert_cardinality(len(source)))


def _is_in_a_cluster() -> bool:
    jobs = {tf.DeviceSpec.from_string(each.name).job for each in tf.config.list_logical_devices()}
    return bool(jobs - {None, "localhost"})


def _require_whole_epoch(source: BatchSource) -> None:
    if not source.progress.upcoming.steps:
        return
    if source.rows_in_next_batch():
        raise UsageError(
            "A tf.data.Dataset has one length for all passes, and this loader's state lies within "
            "an epoch. Finish that by looping over the loader itself, or call set_epoch."
        )
    source.set_epoch(source.epoch + 1)


def _signature(source: BatchSource) -> Any:
    """Only a real batch shows what a transform returns."""
    rows, first_rows = source.rows_in_every_batch, source.rows_in_next_batch()
    if not first_rows:
        raise UsageError("This loader has no batch. Give it more rows, or a smaller batch_size.")

    def spec(values: Any) -> Any:
        if isinstance(values, tf.RaggedTensor):
            shape = (rows, *values.shape[1:])
            return tf.RaggedTensorSpec(shape, values.dtype, values.ragged_rank)
        if isinstance(values, tf.SparseTensor):
            return tf.SparseTensorSpec((rows, *values.shape[1:]), values.dtype)
        tensor = tf.convert_to_tensor(values)
        first = rows if tensor.shape[:1] == [first_rows] else None
        # A transform may have moved the padded axis anywhere.
        later = [None if source.pads else length for length in tensor.shape[1:]]
        return tf.TensorSpec((first, *later)[: tensor.shape.rank], tensor.dtype)

    return map_leaves(spec, source.peek(Delivery(_for_tensorflow)))


def _for_tensorflow(batch: Any) -> Any:
    return map_leaves(_convertible, batch, list_type=_from_list)


def _from_list(members: Iterable[Any]) -> Any:
    """Make one tensor of a list of strings or numbers. tf.data takes any other as a tuple."""
    items = tuple(members)
    if items and all(isinstance(item, str | bytes) for item in items):
        return _convertible(objects(items, (len(items),)))
    return np.array(items) if items and all(map(np.isscalar, items)) else items


def _convertible(values: Any) -> Any:
    if is_sparse_matrix(values):
        (entries := values.tocoo()).sum_duplicates()
        return tf.SparseTensor(np.column_stack(entries.coords), entries.data, entries.shape)
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "OU":
        return as_numbers(values, "TensorFlow")
    items = values.reshape(-1).tolist()
    if items and isinstance(items[0], np.ndarray):
        return _ragged(items, values.shape)
    return objects((encode(i) if isinstance(i, str) else i for i in items), values.shape)


def _ragged(items: list[Values], shape: tuple[int, ...]) -> Any:
    flat = _convertible(np.concatenate(items))
    ragged = tf.RaggedTensor.from_row_lengths(
        flat, np.array([len(item) for item in items], np.int64)
    )
    for length in reversed(shape[1:]):
        ragged = tf.RaggedTensor.from_uniform_row_length(ragged, length)
    return ragged
