"""Suggests the flag that an unknown name may have meant, but only where the guess is safe."""

from collections.abc import Collection
from difflib import SequenceMatcher

# Flags, and what Hugging Face, simpletransformers and kjbert's other commands call the same thing.
# A command gets the first flag that it has.
# fmt: off
_USUAL_NAMES = {
    "initial_checkpoint model": """model model_name model_name_or_path model_path model_id
        model_checkpoint pretrained_model pretrained_model_name_or_path base_model bert_model
        checkpoint preset model_type initial_checkpoint init_checkpoint""",
    "job_dir output_dir output": "output out out_dir output_path output_dir save_dir logging_dir",
    "output": "output_file out_file predictions_file",
    "model": "job_dir model_dir",
    "train_dataset_path": "train train_file train_data train_df train_path train_csv train_dataset",
    "train_dataset_path input": """data data_file data_files data_path dataset dataset_path file csv
        table input input_file input_path""",
    "eval_dataset_path": """validation_file validation_data valid_file val_file dev_file eval_file
        eval_data eval_df eval_dataset""",
    "test_dataset_path input": "test_file test_data test_dataset predict_file test_dataset_path",
    "tfds_name": "dataset_name",
    "text_columns": "text text_col text_column_name text_column_names text_field",
    "label_column": "label labels label_col label_column_name target target_column",
    "label_separator": "label_delimiter",
    "validation_fraction": """validation_split validation_split_percentage val_split test_size
        val_size eval_size""",
    "class_weights": "weight pos_weight",
    "problem_type": "regression do_regression multi_label",
    "max_seq_length": "max_length max_len max_seq_len seq_length sequence_length max_tokens",
    "truncation": "sliding_window",
    "num_train_epochs": "epochs num_epochs n_epochs max_epochs",
    "max_steps": "steps num_steps train_steps num_train_steps max_train_steps",
    "train_batch_size": "batch batch_size bs per_device_train_batch_size per_gpu_train_batch_size",
    "eval_batch_size": "per_device_eval_batch_size per_gpu_eval_batch_size",
    "learning_rate": "lr rate",
    "warmup_proportion": "warmup warmup_ratio warmup_steps num_warmup_steps",
    "optimizer": "optim",
    "dropout_rate": "dropout hidden_dropout_prob classifier_dropout",
    "max_grad_norm": "clipnorm gradient_clip_val",
    "seed": "manual_seed random_seed data_seed",
    "precision": "fp16 bf16 mixed_precision",
    "steps_per_loop": "logging_steps",
    "num_eval_per_epoch": """eval_steps eval_strategy evaluation_strategy evaluate_during_training
        evaluate_during_training_steps""",
    "best_metric": "metric metric_for_best_model load_best_model_at_end early_stopping_metric",
    "early_stopping_patience": "early_stopping use_early_stopping",
    "save_checkpoints_steps": "save_steps save_strategy checkpointing_steps",
    "keep_checkpoints": "save_total_limit",
    "overwrite": "overwrite_output_dir force",
    "num_cores": """cores cpus threads num_threads thread_count workers num_workers n_jobs
        process_count""",
    "vocab_file": "vocab tokenizer tokenizer_name",
    "bert_config_file": "config_name",
    "do_predict": "do_test",
}
# fmt: on
# Flags of other tools that kjbert needs no counterpart for.
_NOT_NEEDED = {
    "gradient_accumulation_steps": "Give the whole batch as --train_batch_size: a large one is "
    "split by itself.",
    "num_labels": "Leave it out: the labels are found in the data.",
    "resume_from_checkpoint": "Leave it out: the same command goes on from the last checkpoint.",
}


def suggest(name: str, known: Collection[str], prefix: str = "--") -> str:
    """Return a sentence of advice about a `name` that is none of a command's `known` flags."""
    name = name.lower().replace("-", "_")
    if name in _NOT_NEEDED and "train_batch_size" in known:
        return _NOT_NEEDED[name]
    meanings: dict[str, list[str]] = {}
    for flags, names in _USUAL_NAMES.items():
        for usual in names.split():
            meanings.setdefault(usual, []).extend(flag for flag in flags.split() if flag in known)
    meanings |= {flag: [flag] for flag in known}
    typos, nearest = min((_typos(name, each), each) for each in meanings)
    if not typos or (typos <= 1 and len(name) > 2):
        candidates = meanings[nearest][:1]
    else:
        candidates = [flag for flag in known if set(name.split("_")) <= set(flag.split("_"))]
    if not 0 < len(candidates) <= 3:
        return "--help lists the flags."
    return f"Did you mean {' or '.join(prefix + flag for flag in candidates)}?"


def _typos(typed: str, name: str) -> float:
    """Count the letters that are missing, added or wrong. Swapped letters count half."""
    typed, name = typed.replace("_", ""), name.replace("_", "")
    shared = sum(block.size for block in SequenceMatcher(None, typed, name).get_matching_blocks())
    typos = max(len(typed), len(name)) - shared
    return typos / 2 if sorted(typed) == sorted(name) else typos
