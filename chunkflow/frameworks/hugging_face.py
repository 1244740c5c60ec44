"""Loaders as the datasets of Hugging Face's `Trainer`."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from chunkflow.base.errors import UsageError
from chunkflow.frameworks.arrays import map_leaves
from chunkflow.reading.padding import MASK_SUFFIX


class HuggingFaceMixin:
    """Lets a `transformers.Trainer` take loaders wherever it takes datasets.

    Name it first among the bases: `class Trainer(HuggingFaceMixin, transformers.Trainer)`. A loader
    has its own batch size and order, and needs no collator. Other datasets work as before.
    """

    args: Any
    model: Any
    accelerator: Any
    train_dataset: Any
    eval_dataset: Any
    compute_metrics: Any

    _has_loaders = False
    _rows_by_step: list[int] | None = None
    """Those of this rank, during an evaluation over a loader."""

    def get_train_dataloader(self) -> Any:
        return self._prepared(self.train_dataset) or self._trainer.get_train_dataloader()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        return self._prepared(dataset) or self._trainer.get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._prepared(test_dataset) or self._trainer.get_test_dataloader(test_dataset)

    @property
    def _trainer(self) -> Any:
        return super()

    def _prepared(self, dataset: Any) -> Any:
        from chunkflow.frameworks.torch_loader import TorchLoader

        if not isinstance(dataset, TorchLoader) and not hasattr(dataset, "to_dataloader"):
            return None
        self._has_loaders = True
        if isinstance(dataset, TorchLoader):
            return self.accelerator.prepare(dataset)
        if not len(dataset):
            raise UsageError(
                "This loader has no batch. Give it more rows, or a smaller batch_size."
            )
        args = self.args
        loader = dataset.to_dataloader(
            args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
            persistent_workers=args.dataloader_persistent_workers and dataset is self.train_dataset,
            prefetch_factor=args.dataloader_prefetch_factor,
        )
        return self.accelerator.prepare(loader)

    def _prepare_inputs(self, inputs: Any) -> Any:
        """A model would take the masks of `pad` for options of its own, and attend to padding."""
        main = getattr(self.model, "main_input_name", "input_ids")
        if self._has_loaders and isinstance(inputs, dict):
            known = inspect.signature(self.model.forward).parameters
            unknown = {name + MASK_SUFFIX for name in inputs} - known.keys()
            if (own := main + MASK_SUFFIX) in inputs and own in unknown:
                inputs = {"attention_mask": inputs[own], **inputs}
            inputs = {name: value for name, value in inputs.items() if name not in unknown}
        return self._trainer._prepare_inputs(inputs)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        """The trainer expects batches of one size, which its ranks take in turn."""
        from chunkflow.frameworks.torch_loader import TicketDataset

        evaluate = partial(self._trainer.evaluation_loop, dataloader, *arguments, **options)
        if not isinstance(getattr(dataloader, "dataset", None), TicketDataset):
            return evaluate()
        if self.args.world_size > 1 and not self.args.eval_do_concat_batches:
            raise UsageError("To put the ranks' rows in order, set eval_do_concat_batches=True.")
        with ExitStack() as undo:
            undo.enter_context(_set(self, "_rows_by_step", []))
            undo.enter_context(_set(self, "gather_function", _gather))
            # It repeats each loss this often, and `prediction_step` gives one for each row.
            undo.enter_context(_set(self.args, "per_device_eval_batch_size", 1))
            if self.compute_metrics and not self.args.batch_eval_metrics:
                in_order = partial(self._metrics_in_order, self.compute_metrics)
                undo.enter_context(_set(self, "compute_metrics", in_order))
            output = evaluate()
            predictions, labels = self._in_order((output.predictions, output.label_ids))
        return output._replace(predictions=predictions, label_ids=labels)

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        from transformers.trainer_pt_utils import find_batch_size

        rows = find_batch_size(inputs)
        loss, *results = self._trainer.prediction_step(model, inputs, *arguments, **options)
        if self._rows_by_step is not None:
            self._rows_by_step.append(rows)
            loss = None if loss is None else loss.expand(rows)
        return loss, *results

    def _metrics_in_order(self, compute: Callable[[Any], Any], results: Any) -> Any:
        return compute(type(results)(**self._in_order(_fields(results))))

    def _in_order(self, results: Any) -> Any:
        """Rows were gathered step by step, and each rank has a run of them."""
        from accelerate.utils import gather_object

        counts = np.array(gather_object([self._rows_by_step]), np.int64)
        ranks = np.tile(np.arange(len(counts)), counts.shape[1]).repeat(counts.T.reshape(-1))
        order = np.argsort(ranks, kind="stable")
        return map_leaves(lambda v: v[order] if np.shape(v)[:1] == order.shape else v, results)


def _fields(results: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(results).items() if name != "elements"}


def _gather(results: Any) -> Any:
    """Unlike accelerate's, it takes ranks whose last batches differ in size."""
    import torch
    from accelerate.utils import gather_object, recursively_apply

    def gather(values: Any) -> Any:
        return torch.cat(gather_object([torch.atleast_1d(values).cpu()])).to(values.device)

    return recursively_apply(gather, results)


@contextmanager
def _set(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
