"""One rank of some runs under a real trainer: trainer_runs.py TRAINER FOLDER.

It writes what each run saw to FOLDER/RANK.json. A run is a list of steps, each an epoch and rows.
"""

import json
import os
import sys
from functools import partial
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import chunkflow

EPOCHS, STOP = 3, 8  # of 6 steps each, on two ranks
FOLDER = Path(sys.argv[2])


def jitter(batch, rng):
    return batch | {"x": batch["x"] + rng.normal(0, 0.1, batch["x"].shape).astype("float32")}


def note_read(log, batch):
    with log.open("a") as file:  # workers write here too
        print(json.dumps(batch["id"].tolist()), file=file)
    return batch


def training(log=None):
    ds = chunkflow.open_dataset(FOLDER / "train.zarr")
    transform = log and partial(note_read, FOLDER / f"{log}-{os.environ['RANK']}.log")
    return ds.batches(10, shuffle=True, shuffle_window=3, augment=jitter, transform=transform)


def validation():
    return chunkflow.open_dataset(FOLDER / "train.zarr").subset(slice(41)).batches(10)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = torch.nn.Linear(4, 1)

    def forward(self, batch):
        return (self.linear(batch["x"])[:, 0] - batch["id"] / 100).square().mean()


def weights_of(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()]).tolist()


def refusal(run):
    try:
        run()
    except chunkflow.ChunkflowError as error:
        return str(error)


def with_lightning():
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self, make):
            super().__init__()
            self.model, self.make, self.steps, self.validated = Model(), make, [], []

        def train_dataloader(self):
            return self.make()

        def val_dataloader(self):
            return validation().to_dataloader()

        predict_dataloader = val_dataloader

        def training_step(self, batch):
            self.steps.append([self.current_epoch, batch["id"].tolist()])
            return self.model(batch)

        def on_validation_start(self):
            self.validated = []

        def validation_step(self, batch):
            self.validated += batch["id"].tolist()

        def predict_step(self, batch):
            return batch["id"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)

    def fit(make, saves=None, resumes=None, **options):
        savers = [
            ModelCheckpoint(FOLDER / str(saves), "{step}", save_top_k=-1, every_n_train_steps=2),
            ModelCheckpoint(FOLDER / str(saves), "{epoch}", save_top_k=-1),
        ]
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            max_epochs=EPOCHS,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            enable_checkpointing=bool(saves),
            callbacks=savers if saves else None,
            **options,
        )
        trainer.fit(module := Module(make), ckpt_path=resumes and FOLDER / f"{resumes}.ckpt")
        return {
            "steps": module.steps,
            "length": trainer.num_training_batches,
            "weights": weights_of(module),
            "validated": module.validated,
            "predicted": torch.cat(trainer.predict(module)).tolist() if saves else None,
        }

    for workers in (0, 2):
        name, make = (
            f"{workers} workers",
            lambda log=None, n=workers: training(log).to_dataloader(n),
        )
        yield name, fit(make, saves=name)
        yield f"{name}, resumed", fit(partial(make, name), resumes=f"{name}/step={STOP}")
        yield f"{name}, after an epoch", fit(make, resumes=f"{name}/epoch=0")
        yield f"{name}, at a last step", fit(make, resumes=f"{name}/step=6")
        yield f"{name}, reloaded", fit(make, reload_dataloaders_every_n_epochs=1)

        def plain(n=workers):
            return DataLoader(training().to_torch(), batch_size=None, num_workers=n)

        yield f"{name}, plain", fit(plain, saves=f"plain {workers}")
        yield f"{name}, plain, reloaded", fit(plain, reload_dataloaders_every_n_epochs=1)
        yield f"{name}, plain, after an epoch", fit(plain, resumes=f"plain {workers}/epoch=0")
        yield f"{name}, plain, at a last step", fit(plain, resumes=f"plain {workers}/step=6")
        within = partial(fit, plain, resumes=f"plain {workers}/step={STOP}")
        yield f"{name}, refused", refusal(within)
    yield "0 workers, bare", fit(lambda: training().to_torch(), saves="bare")
    yield (
        "0 workers, bare, resumed",
        fit(lambda: training().to_torch(), resumes=f"bare/step={STOP}"),
    )


def with_accelerate():
    from accelerate import Accelerator

    def fit(name, workers, resumes=False):
        accelerator, model, steps = Accelerator(cpu=True), Model(), []
        model, optimizer, loader, validating = accelerator.prepare(
            model,
            torch.optim.SGD(model.parameters(), 0.1, momentum=0.5),
            training(name if resumes else None).to_dataloader(workers),
            validation().to_dataloader(workers),
        )
        if resumes:
            accelerator.load_state(FOLDER / name)
        first, done = divmod(STOP if resumes else 0, len(loader))
        for epoch in range(first, EPOCHS):
            if resumes:  # a run from the start counts epochs by itself
                loader.set_epoch(epoch)
            for batch in accelerator.skip_first_batches(loader, done) if done else loader:
                accelerator.backward(model(batch))
                optimizer.step()
                optimizer.zero_grad()
                steps.append([epoch, batch["id"].tolist()])
                if len(steps) == STOP and not resumes:
                    accelerator.save_state(FOLDER / name)
                    accelerator.wait_for_everyone()
            done = 0
        validated, gathered = [], []
        for batch in validating:
            validated += batch["id"].tolist()
            gathered += accelerator.gather_for_metrics(batch["id"].tolist(), use_gather_object=True)
        facts = {"length": len(loader), "validated": validated, "gathered": gathered}
        return {"steps": steps, "weights": weights_of(model), **facts}

    for workers in (0, 2):
        name = f"{workers} workers"
        yield name, fit(name, workers)
        yield f"{name}, resumed", fit(name, workers, resumes=True)
        plain = DataLoader(training().to_torch(), batch_size=None, num_workers=workers)
        yield f"{name}, refused", refusal(partial(list, Accelerator(cpu=True).prepare(plain)))
    skipping = Accelerator(cpu=True).skip_first_batches(training().to_dataloader(), 2)
    yield "undivided", refusal(partial(list, skipping))


def with_hugging_face():
    import transformers

    class Trainer(chunkflow.HuggingFaceMixin, transformers.Trainer):
        pass

    class Bert(transformers.BertForSequenceClassification):
        def forward(self, id, x, labels=None):
            (self.steps if self.training else self.validated).append(id.tolist())
            return super().forward(inputs_embeds=x[:, None], labels=labels)

    def labelled(loader_of, *arguments, **options):
        ds = chunkflow.open_dataset(FOLDER / "train.zarr")
        return loader_of(ds.assign(labels=torch.arange(len(ds)) % 3), *arguments, **options)

    def train_set(ds, log=None):
        transform = log and partial(note_read, FOLDER / f"{log}-{os.environ['RANK']}.log")
        return ds.batches(10, shuffle=True, shuffle_window=3, augment=jitter, transform=transform)

    def fit(name, workers, resumes=False, kind=Trainer):
        torch.manual_seed(0)
        sizes = {"hidden_size": 4, "num_attention_heads": 1, "intermediate_size": 4}
        model = Bert(
            transformers.BertConfig(vocab_size=2, num_hidden_layers=1, num_labels=3, **sizes)
        )
        model.steps, model.validated, seen = [], [], {}
        arguments = transformers.TrainingArguments(
            FOLDER / name,
            num_train_epochs=EPOCHS,
            learning_rate=0.01,
            save_steps=STOP,
            save_strategy="no" if resumes else "steps",
            use_cpu=True,
            ddp_backend="gloo",
            dataloader_num_workers=workers,
            disable_tqdm=True,
            report_to="none",
        )
        trainer = kind(
            model,
            arguments,
            train_dataset=labelled(train_set, name if resumes else None),
            eval_dataset=labelled(lambda ds: ds.subset(slice(41)).batches(10)),
            compute_metrics=lambda results: seen.update(labels=results.label_ids.tolist()) or {},
        )
        trainer.train(resume_from_checkpoint=resumes and str(FOLDER / name / f"checkpoint-{STOP}"))
        length, first = trainer.state.max_steps // EPOCHS, STOP if resumes else 0
        steps = [[step // length, rows] for step, rows in enumerate(model.steps, first)]
        facts = {"steps": steps, "weights": weights_of(model), "length": length}
        if kind is not Trainer:
            return facts
        loss, validated = trainer.evaluate()["eval_loss"], sum(model.validated, [])  # noqa: RUF017
        predictions = trainer.predict(trainer.eval_dataset).predictions
        whole = labelled(lambda ds: ds.to_torch()[:41])
        expected = model.eval()(**whole)
        return facts | {
            "validated": validated,
            "labels": seen["labels"],
            "losses": [loss, expected.loss.item()],
            "error": (torch.as_tensor(predictions) - expected.logits).abs().max().item(),
        }

    def giving(make):
        return type("Own", (transformers.Trainer,), {"get_train_dataloader": make})

    for workers in (0, 2):
        name = f"{workers} workers"
        yield name, fit(name, workers)
        yield f"{name}, resumed", fit(name, workers, resumes=True)

        def plain(self, n=workers):
            return DataLoader(labelled(train_set).to_torch(), batch_size=None, num_workers=n)

        prepared = giving(lambda self, plain=plain: self.accelerator.prepare(plain(self)))
        yield f"{name}, plain, skipping", fit(name, workers, resumes=True, kind=giving(plain))
        yield f"{name}, refused", refusal(partial(fit, "refused", workers, kind=prepared))
    bare = giving(lambda self: labelled(train_set).to_torch())

    # Padding has no say in a prediction.
    sizes = {"hidden_size": 4, "num_attention_heads": 1, "initializer_range": 1.0}
    config = transformers.BertConfig(vocab_size=9, num_hidden_layers=1, **sizes)
    model = transformers.BertForSequenceClassification(config)
    trainer = Trainer(model, transformers.TrainingArguments(FOLDER / "padded", use_cpu=True))
    rows = chunkflow.open_dataset(FOLDER / "train.zarr", columns=["id"]).subset(slice(8))
    rows = rows.assign(input_ids=[list(range(1, 2 + row)) for row in range(8)])
    options = {"pad": 0, "transform": lambda b: {n: v for n, v in b.items() if n != "id"}}
    loaders = rows.batches(1, **options), rows.batches(4, **options).to_dataloader()
    torch.testing.assert_close(*(trainer.predict(loader).predictions for loader in loaders))
    yield "0 workers, bare, skipping", fit("0 workers", 0, resumes=True, kind=bare)


if __name__ == "__main__":
    runs = dict(globals()[f"with_{sys.argv[1]}"]())
    (FOLDER / f"{os.environ['RANK']}.json").write_text(json.dumps(runs))
