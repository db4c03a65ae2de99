"""Fine-tune with sentence-transformers' trainer, with fused AdamW and no duplicates in a batch."""

import json
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peer_job import ProgressFile, read_job, trainer_arguments
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer import losses
from transformers import TrainerCallback


class CountingTrainer(SentenceTransformerTrainer):
    """A trainer that counts the real tokens of each step."""

    tokens = 0

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        masks = (mask for name, mask in inputs.items() if name.endswith("attention_mask"))
        self.tokens = sum(int(mask.sum()) for mask in masks)
        return super().training_step(model, inputs, *args, **kwargs)

    def add_model_card_callback(self, *_: Any) -> None:
        """Spare it the model card, whose statistics and examples take time."""


class TrainerProgress(TrainerCallback):
    """Writes a progress line after each step."""

    def __init__(self, trainer: CountingTrainer, path: str) -> None:
        self.trainer, self.progress = trainer, ProgressFile(path)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.progress.write(step=state.global_step, tokens=self.trainer.tokens)


def _main() -> None:
    job = read_job()
    torch.set_num_threads(job["threads"])
    model = SentenceTransformer(job["model"], device="cpu")
    model.max_seq_length = job["max_seq_length"]
    columns = json.loads(Path(job["train"]).read_text())
    has_scores = "score" in columns
    loss = (losses.CoSENTLoss if has_scores else losses.MultipleNegativesRankingLoss)(model)
    if len(job["widths"]) > 1:
        loss = losses.MatryoshkaLoss(model, loss, job["widths"])
    arguments = SentenceTransformerTrainingArguments(
        **trainer_arguments(job),
        optim="adamw_torch_fused",
        batch_sampler="batch_sampler" if has_scores else "no_duplicates",
    )
    trainer = CountingTrainer(model, arguments, Dataset.from_dict(columns), loss=loss)
    trainer.add_callback(TrainerProgress(trainer, job["progress"]))
    trainer.train()
    model.save(job["output"], create_model_card=False)


if __name__ == "__main__":
    _main()
