"""One worker of Keras under tf.distribute: keras_runs.py STORE. It prints the rows of its runs."""

import json
import sys

import keras
import tensorflow as tf

import chunkflow

strategy = tf.distribute.MultiWorkerMirroredStrategy()
own_share = {"rank": strategy.cluster_resolver.task_id, "world_size": 2}


class Counter(keras.Model):
    """It learns nothing, and notes the rows of each step."""

    def __init__(self):
        super().__init__()
        self.epochs = []

    def call(self, rows):
        return rows

    def train_step(self, rows):
        tf.numpy_function(lambda seen: self.epochs[-1].append(seen.tolist()), [rows], [])
        return {"rows": tf.shape(rows)}


def fit(make):
    with strategy.scope():
        model = Counter()
        model.compile(jit_compile=False)
    begin = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: model.epochs.append([]))
    model.fit(make(), epochs=2, shuffle=False, verbose=0, callbacks=[begin])
    return model.epochs


def dataset(**options):
    ds = chunkflow.open_dataset(sys.argv[1], columns=["id"])
    return ds.batches(96, shuffle=True, transform=lambda b: b["id"], **options).to_tensorflow()


makers = [
    dataset,
    lambda: dataset(**own_share),
    lambda: strategy.distribute_datasets_from_function(lambda _: dataset(**own_share)),
]
print(json.dumps(list(map(fit, makers))))
