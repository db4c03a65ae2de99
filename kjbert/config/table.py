"""The flags of `train`.

To add one, add its entry here and a field of the same name in settings.py, which holds its
default. Then run `python -m kjbert.config.usage docs/flags.md`. If it decides the result, also
add it to `FIRST_DEFAULTS` in defaults.py and to `DECIDING` in jobs/files/record.py.
"""

from dataclasses import fields, replace

from kjbert.config.flag import Flag
from kjbert.config.settings import JobSettings

GLUE_TASKS = ("cola", "sst2", "mrpc", "rte", "wnli", "stsb", "qnli", "qqp", "mnli")

# For each flag that is a field of the settings, the section of JobSettings that holds it.
SECTION_OF = {
    field.name: section.name
    for section in fields(JobSettings)
    if section.name not in ("stages", "origin")
    for field in fields(getattr(JobSettings(), section.name))
    if field.name != "legacy"
}

# fmt: off
_TOPICS = {
    "job": (
        Flag("job_dir", "path", "Where everything is written.", spelling="job-dir",
             aliases=("model_dir", "output_dir"), default_text="required"),
        Flag("mode", "choice", "What the job does.", default="train_and_eval",
             choices=("train_and_eval", "eval", "predict", "export_only")),
        Flag("do_train", "boolean", "Train. With do_eval and do_predict, it stands for mode."),
        Flag("do_eval", "boolean", "Score the validation set."),
        Flag("do_predict", "boolean", "Write test_results.tsv."),
    ),
    "model": (
        Flag("initial_checkpoint", "source",
             "A Hugging Face name, NAME@REVISION or folder, a KerasNLP preset name or folder, a "
             "TF1 or TF2 checkpoint, or an earlier job's model/.", aliases=("init_checkpoint",)),
        Flag("predict_checkpoint_path", "source",
             "The model to score in a job that does not train, in place of initial_checkpoint."),
        Flag("bert_config_file", "path",
             "The model's sizes, where the checkpoint has no config of its own. Alone, it means "
             "random weights."),
        Flag("vocab_file", "path", "The WordPiece vocabulary.", default_text="the checkpoint's"),
        Flag("do_lower_case", "boolean", "Lower-case the text and strip its accents.",
             default_text="the checkpoint's"),
    ),
    "data": (
        Flag("task_name", "choice", "A GLUE task, or XNLI.", choices=(*GLUE_TASKS, "xnli")),
        Flag("data_dir", "path", "The task's folder, or the folder above it.",
             default_text="$GLUE_DIR, else TensorFlow Datasets"),
        Flag("tfds_name", "string", "A text set of TensorFlow Datasets."),
        Flag("tfds_data_dir", "path", "Where TensorFlow Datasets keeps its prepared sets."),
        Flag("train_dataset_path", "paths",
             "Training data: a table of text, a folder of classes, or TFRecords. A file, a glob or "
             "a comma list.",
             aliases=("train_data_path", "training_data_path", "train_file")),
        Flag("eval_dataset_path", "paths", "Validation data, in the same forms.",
             aliases=("eval_data_path", "predict_file")),
        Flag("test_dataset_path", "paths", "Data to predict on, for test_results.tsv."),
        Flag("input_meta_data_path", "path",
             "JSON that describes the TFRecords. Without it they are inspected."),
        Flag("max_seq_length", "integer", "The most tokens in an example.", minimum=5,
             default_text="the records' or the trained model's own, else 128"),
    ),
    "tables": (
        Flag("text_columns", "list",
             "The columns of text, by name or position. Two are a pair; more are joined.",
             default_text="found"),
        Flag("label_column", "string", "The column of labels.", default_text="found"),
        Flag("id_column", "string", "The column of ids.", default_text="found"),
        Flag("problem_type", "choice", "What the labels are.", default_text="found",
             choices=("single_label", "multi_label", "regression", "tagging",
                      "question_answering", "masked_lm")),
        Flag("label_separator", "string", "What stands between the labels of a multi-label row."),
        Flag("validation_fraction", "float",
             "The share of rows held out where there is no validation file.", minimum=0, below=1),
        Flag("class_weights", "string",
             "Weights in the loss: balanced, or NAME=WEIGHT,... by class."),
        Flag("truncation", "choice",
             "Which part of a long text is kept. windows reads it all, for one prediction.",
             choices=("head", "head_tail", "windows"),
             default_text="the trained model's own, else head"),
        Flag("skip_bad_rows", "boolean", "Count and skip bad rows, rather than stop at the first."),
        Flag("encoding", "string", "Of the text in the data's files, such as utf-8 or cp1252.",
             default_text="utf-8, or utf-16 with its mark"),
        Flag("sheet", "string", "Of a workbook, by name or position.", default_text="found"),
    ),
    "tasks": (
        Flag("doc_stride", "integer", "The step between the windows of a question's context.",
             minimum=1, default_text="128"),
        Flag("max_query_length", "integer",
             "The most tokens of a question, and at most half of max_seq_length.", minimum=1,
             default_text="64"),
        Flag("max_answer_length", "integer", "The most tokens of a predicted answer.", minimum=1,
             default_text="30"),
        Flag("n_best_size", "integer", "Answers to a question in nbest_predictions.json.",
             minimum=1, maximum=200, default_text="20"),
        Flag("version_2_with_negative", "boolean", "A question may have no answer.",
             default_text="found"),
        Flag("null_score_diff_threshold", "float",
             "Give no answer where that scores higher than the best one by more than this.",
             default_text="0"),
        Flag("teacher", "source",
             "A trained job or model, whose probabilities are learnt along with the labels."),
        Flag("unlabelled_dataset_path", "paths", "More texts for the teacher to label."),
    ),
    "training": (
        Flag("recipe", "choice",
             "auto chooses the rate, the epochs and the length where they are not given, and fits "
             "the head first. classic is AI Platform's defaults, which are "
             "those listed here, with a random head.", choices=("auto", "classic"),
             default_text="classic for TFRecords and task_name, else auto"),
        Flag("old_classes", "choice",
             "What becomes of the classes of a fine-tuned initial_checkpoint. auto keeps them by "
             "replaying its job's rows, and stops where that is impossible, may not be meant, or "
             "loses over 3 points. keep goes on in the last two cases. drop trains on the new data "
             "alone.", choices=("auto", "keep", "drop")),
        Flag("num_train_epochs", "float", "Passes over the data; fractions are allowed.", above=0),
        Flag("max_steps", "integer",
             "Steps to train, in place of num_train_epochs. The schedule spans them.", minimum=1),
        Flag("train_batch_size", "integer", "Examples in a step, over all devices.", minimum=1),
        Flag("learning_rate", "float", "The peak rate.", above=0),
        Flag("end_lr", "float", "The rate that the linear decay ends at.", minimum=0),
        Flag("warmup_proportion", "float", "The share of the steps over which the rate rises.",
             minimum=0, maximum=1),
        Flag("optimizer", "choice", "The update rule.", aliases=("optimizer_type",),
             choices=("adamw", "adam", "adamax", "nadam", "lazy_adam")),
        Flag("weight_decay", "float", "Decoupled decay of all but biases and layer norms.",
             minimum=0, default_text="0.01 for adamw, else 0"),
        Flag("max_grad_norm", "float", "Clip the gradient to this norm; 0 does not clip.",
             minimum=0),
        Flag("dropout_rate", "float", "The rate of every dropout.", minimum=0, below=1,
             default_text="the config's"),
        Flag("pooling", "choice",
             "What the head reads: the [CLS] token, or the mean of all tokens. Of the exports, "
             "huggingface cannot hold mean.", choices=("cls", "mean"),
             default_text="the trained model's own, else cls"),
        Flag("freeze_layers", "float",
             "Keep the embeddings and this many of the lowest layers as they are. Below 1 it is a "
             "share of the layers, rounded down; 0 trains everything.", minimum=0),
        Flag("frozen_cache_gb", "float",
             "Memory for the frozen layers' output, which is then computed only once. It never "
             "changes the result.", minimum=0, maximum=1_000_000),
        Flag("seed", "integer", "Seeds the new head, the shuffle, dropout and the held-out rows.",
             minimum=0, maximum=2**31 - 1),
        Flag("pack", "boolean",
             "Train without padding. --nopack trains the stock BertBackbone on padded batches."),
        Flag("precision", "choice",
             "Of the operands of training's large matmuls. auto takes int8 where the processor "
             "gains by it, else float32.",
             choices=("auto", "float32", "int16", "int8", "bfloat16")),
        Flag("gradients", "choice",
             "sampled leaves most small rows out of the backward pass, without bias. auto samples "
             "wherever the native kernels run.", choices=("auto", "exact", "sampled")),
        Flag("kernels", "choice",
             "native is kjbert's own in C, and refuses to run without them; xla is their plain JAX "
             "twins. auto takes native where they are built.", choices=("auto", "native", "xla")),
        Flag("scale_loss", "boolean",
             "Changes nothing, and the log says so: each loss is always divided by the global "
             "batch size."),
        Flag("use_keras_compile_fit", "boolean", "Train through Keras's compile() and fit()."),
        Flag("steps_per_loop", "integer",
             "Steps between log lines and summaries. It never changes the weights.", minimum=1,
             aliases=("iterations_per_loop",)),
        Flag("log_steps", "integer", "Steps between log lines, in place of steps_per_loop.",
             minimum=1),
    ),
    "cores": (
        Flag("num_cores", "integer", "Cores to use; 0 is all that affinity and the quota allow.",
             minimum=0),
        Flag("num_devices", "integer", "N, the virtual devices that share a batch; 0 is automatic.",
             minimum=0, maximum=1024, aliases=("inter_op_parallelism_threads",)),
        Flag("per_device_batch_size", "integer",
             "b. It needs num_devices, and sets train_batch_size to N*b; 0 leaves that alone.",
             minimum=0),
        Flag("intra_op_parallelism_threads", "integer", "The size of XLA's pool; 0 is automatic.",
             minimum=0),
        Flag("log_device_placement", "boolean", "Log which device holds what."),
    ),
    "validation": (
        Flag("eval_batch_size", "integer",
             "Without the native kernels, the most examples that a device scores at a time, kept "
             "between 32 and 128. It never changes a score.",
             minimum=1),
        Flag("predict_batch_size", "integer",
             "The same for predictions on XLA's kernels. The native ones take about 384 tokens at "
             "a time instead.", minimum=1,
             default_text="eval_batch_size"),
        Flag("overlap_eval", "boolean", "Validate while training goes on.",
             default_text="true"),
        Flag("num_eval_per_epoch", "number",
             "Validations in an epoch; 0.25 is one in four epochs. The last step always has one.",
             above=0),
        Flag("num_folds", "integer",
             "Cross-validate in this many folds, and then train on all rows.", minimum=2,
             maximum=100),
        Flag("best_metric", "string",
             "Export the model that validates best by this metric, rather than the last. Its "
             "validation score is then optimistic, and is marked so."),
        Flag("early_stopping_patience", "integer",
             "Stop after this many validations without a gain; 0 never stops early.", minimum=0),
    ),
    "saving": (
        Flag("save_checkpoints_steps", "integer", "Steps between checkpoints.", minimum=1),
        Flag("keep_checkpoints", "integer", "How many of the latest checkpoints stay.", minimum=1),
        Flag("overwrite", "boolean", "Replace the run that the job directory holds."),
        Flag("export_formats", "list", "Formats to write besides the KerasNLP preset, or none.",
             choices=("huggingface", "onnx", "onnx_int8", "saved_model"),
             default_text="saved_model after a TF checkpoint, else none"),
        Flag("model_export_path", "path", "A further folder to write the SavedModel to."),
    ),
    "hosts": (
        Flag("coordinator_address", "string",
             "HOST:PORT, where process 0 listens. The traffic is not authenticated."),
        Flag("num_processes", "integer",
             "Processes that share the batch. The cores flags count for each.",
             minimum=1),
        Flag("process_id", "integer", "This process's number. Process 0 writes the job directory.",
             minimum=0),
    ),
}
# fmt: on


def _complete(flag: Flag, topic: str) -> Flag:
    if flag.name not in SECTION_OF:
        return replace(flag, topic=topic)
    section = getattr(JobSettings(), SECTION_OF[flag.name])
    return replace(flag, topic=topic, default=getattr(section, flag.name))


TOPICS = tuple(_TOPICS)
TRAIN_FLAGS = {
    flag.name: _complete(flag, topic) for topic, flags in _TOPICS.items() for flag in flags
}
