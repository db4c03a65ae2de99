"""Fine-tune with the Hugging Face Trainer: as it comes, or grouped by length with fused AdamW."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from peer_job import ProgressFile, read_job, read_rows, scores, trainer_arguments
from transformers import (
    AutoTokenizer,
    DataCollatorForTokenClassification,
    DataCollatorWithPadding,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)


class SpreadBatches(torch.utils.data.Sampler):
    """Reorders the grouped sampler's batches, so that any few in a row have the mean length.

    That sampler goes from long to short, and a few random batches can be a third off the mean.
    """

    def __init__(self, sampler: Any, size: int) -> None:
        self.sampler, self.size = sampler, size

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[int]:
        order = list(self.sampler)
        whole = len(order) - len(order) % self.size
        batches = [order[start : start + self.size] for start in range(0, whole, self.size)]
        batches.sort(key=lambda batch: sum(self.sampler.lengths[i] for i in batch))
        # Neighbouring multiples of the golden ratio lie evenly between 0 and 1.
        places = (0.5 + np.arange(len(batches)) * (5**0.5 - 1) / 2) % 1
        for rank in places.argsort().argsort():
            yield from batches[rank]
        yield from order[whole:]


class CountingTrainer(Trainer):
    """A Trainer that counts the real tokens of each step, and spreads its grouped batches."""

    tokens = 0

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self.tokens = int(inputs["attention_mask"].sum())
        return super().training_step(model, inputs, *args, **kwargs)

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        sampler = super()._get_train_sampler(*args, **kwargs)
        if self.args.train_sampling_strategy != "group_by_length":
            return sampler
        return SpreadBatches(sampler, self.args.train_batch_size)


class TrainerProgress(TrainerCallback):
    """Writes progress lines, and makes the Trainer validate after the same steps as kjbert."""

    def __init__(self, trainer: CountingTrainer, job: dict[str, Any]) -> None:
        self.trainer, self.job = trainer, job
        self.progress = ProgressFile(job["progress"])

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.progress.write(step=state.global_step, tokens=self.trainer.tokens)
        control.should_evaluate = state.global_step in self.job["validation_steps"]

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        first = "eval_0_"
        metrics = kwargs["metrics"].items()
        found = {key.removeprefix(first): value for key, value in metrics if key.startswith(first)}
        if found:
            self.progress.write(step=state.global_step, eval=found)


def _main() -> None:
    job = read_job()
    torch.set_num_threads(job["threads"])
    set_seed(job["seed"])
    # Not the automatic class: the configs of Google's small models may name no model_type.
    kind = getattr(transformers, f"{job['class_prefix']}{job['head']}")
    model = kind.from_pretrained(
        job["model"], num_labels=job["num_outputs"], ignore_mismatched_sizes=True
    )
    tokenizer = AutoTokenizer.from_pretrained(
        job["model"], config=model.config, do_lower_case=job["lower_case"]
    )

    has_texts, is_tagging = "Sequence" in job["head"], "Token" in job["head"]

    def examples(path: str) -> list[dict[str, Any]]:
        if not has_texts:
            return list(map(json.loads, Path(path).read_text().splitlines()))
        columns, labels = read_rows(path)
        encoded = tokenizer(*columns, truncation=True, max_length=job["max_seq_length"])
        features = {**encoded, "label": labels}
        rows = zip(*features.values(), strict=True)
        return [dict(zip(features, row, strict=True)) for row in rows]

    tuned = {"train_sampling_strategy": "group_by_length", "optim": "adamw_torch_fused"}
    arguments = TrainingArguments(
        **trainer_arguments(job),
        per_device_eval_batch_size=job["eval_batch_size"],
        prediction_loss_only=not has_texts,
        **(tuned if job["name"].startswith("hf_grouped") else {}),
    )
    collator = DataCollatorForTokenClassification if is_tagging else DataCollatorWithPadding
    trainer = CountingTrainer(
        model=model,
        args=arguments,
        train_dataset=examples(job["train"]),
        eval_dataset={str(i): examples(path) for i, path in enumerate(job["evals"])},
        data_collator=collator(tokenizer),
        processing_class=tokenizer,
        compute_metrics=lambda result: scores(result.predictions, result.label_ids),
    )
    trainer.add_callback(TrainerProgress(trainer, job))
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    _main()
