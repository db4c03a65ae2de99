"""The settings of a job, which are also the declarations of the flags of `train`.

To add a flag, add a `flag_field`, and run `python -m kjbert.config.usage docs/flags.md`. See `Flag`
for `decides` and `first_default`, by which stored jobs resume as they began.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeGuard

from kjbert.errors import InputError
from kjbert.flag import flag_field

if TYPE_CHECKING:  # it loads NumPy, which --help must not wait for
    from kjbert.model.spec import Architecture

GLUE_TASKS = ("cola", "sst2", "mrpc", "rte", "wnli", "stsb", "qnli", "qqp", "mnli")


@dataclass(frozen=True, eq=False)
class InMemoryTable:
    """A DataFrame, a dataset or a list of rows that a caller of the Python API gave as data."""

    keyword: str  # the argument that it was passed as, such as "train_data"
    rows: Any = field(repr=False)

    def __str__(self) -> str:
        """Return the placeholder that run.flags and job.json record instead of the rows."""
        return f"<{self.keyword}>"


DataSource = str | InMemoryTable  # a string is a file, a glob or a comma list


def is_path(source: DataSource | None) -> TypeGuard[str]:
    """Return whether `source` names files, rather than a table in memory or its placeholder."""
    placeholders = ("<train_data>", "<eval_data>", "<unlabelled_data>")
    return isinstance(source, str) and source not in ("", *placeholders)


# fmt: off
@dataclass(frozen=True)
class DataSettings:
    """Where the data is, and how it is read."""

    task_name: str | None = flag_field("data", "choice", None,
        "A GLUE task, or XNLI.", choices=(*GLUE_TASKS, "xnli"))
    data_dir: str | None = flag_field("data", "path", None,
        "The task's folder, or the folder above it.",
        default_text="$GLUE_DIR, else TensorFlow Datasets")
    tfds_name: str | None = flag_field("data", "string", None, "A text set of TensorFlow Datasets.")
    tfds_data_dir: str | None = flag_field("data", "path", None,
        "Where TensorFlow Datasets keeps its prepared sets.")
    train_dataset_path: DataSource | None = flag_field("data", "paths", None,
        "Training data: a table of text, a folder of classes, a folder in BEIR's layout, or "
        "TFRecords. Give a file, a glob or a comma list.",
        aliases=("train_data_path", "training_data_path", "train_file"))
    eval_dataset_path: DataSource | None = flag_field("data", "paths", None,
        "Validation data, in the same forms.", aliases=("eval_data_path", "predict_file"))
    test_dataset_path: str | None = flag_field("data", "paths", None,
        "Data to predict on, for test_results.tsv.")
    input_meta_data_path: str | None = flag_field("data", "path", None,
        "A JSON file that describes the TFRecords. Without it, they are inspected.")
    max_seq_length: int | None = flag_field("data", "integer", None,
        "The most tokens in an example.", minimum=5,
        default_text="the records' or the trained model's own, else 128")

    text_columns: tuple[str, ...] = flag_field("tables", "list", (),
        "The columns of text, by name or by position from 1. Two are a pair; more are joined.",
        default_text="detected")
    label_column: str | None = flag_field("tables", "string", None,
        "The column of labels.", default_text="detected")
    id_column: str | None = flag_field("tables", "string", None,
        "The column of ids.", default_text="detected")
    problem_type: str | None = flag_field("tables", "choice", None,
        "The kind of task.", default_text="detected", choices=(
        "single_label", "multi_label", "regression", "tagging", "question_answering", "masked_lm",
        "embedding", "ranking"))
    label_separator: str | None = flag_field("tables", "string", None,
        "What stands between the labels of a multi-label row.")
    offset_unit: str | None = flag_field("tables", "string", None,
        "What the offsets of entity spans count: characters, utf16 or utf8, with any of +lf, "
        "+crlf, +from1 and +inclusive.", default_text="detected")
    validation_fraction: float = flag_field("tables", "float", 0.1,
        "The share of rows held out where there is no validation file.", minimum=0, below=1)
    class_weights: str | None = flag_field("tables", "string", None,
        "Each class's weight in the loss: balanced, or NAME=WEIGHT,...")
    truncation: str | None = flag_field("tables", "choice", None,
        "Which part of a long text is kept. windows reads all of it, for one prediction.",
        choices=("head", "head_tail", "windows"), default_text="the trained model's own, else head")
    skip_bad_rows: bool = flag_field("tables", "boolean", False,
        "Count and skip bad rows, rather than stop at the first.")
    encoding: str | None = flag_field("tables", "string", None,
        "The encoding of the data's text files, such as utf-8 or cp1252.",
        default_text="utf-8, or utf-16 with a byte-order mark")
    sheet: str | None = flag_field("tables", "string", None,
        "The sheet of a workbook, by name or position.", default_text="detected")

    teacher: str | None = flag_field("tasks", "source", None,
        "A trained job or model to distil: its probabilities are learnt along with the labels.")
    unlabelled_dataset_path: DataSource | None = flag_field("tasks", "paths", None,
        "More texts for the teacher to label.")
    recipe: str | None = flag_field("training", "choice", None,
        "auto chooses the model, the rate, the epochs and the length where they are not given, "
        "fits the head first, and calibrates it last. classic uses AI Platform's defaults, which "
        "are those listed here, with a random head.", choices=("auto", "classic"),
        default_text="classic for TFRecords and task_name, else auto", first_default="classic")
    old_classes: str = flag_field("training", "choice", "auto",
        "What becomes of the classes of a fine-tuned initial_checkpoint. auto keeps them by "
        "replaying its job's rows, and stops where that is impossible, may not be meant, or loses "
        "over 3 points. keep goes on in the last two cases. drop trains on the new data alone.",
        choices=("auto", "keep", "drop"), first_default="drop", decides=False)

    # The flags of task_flags.py that were given, by name.
    task_flags: Mapping[str, Any] = field(default_factory=dict, hash=False)
    legacy: bool = False  # see `JobSettings.as_legacy`


@dataclass(frozen=True)
class ModelSettings:
    """The model that a job starts from."""

    initial_checkpoint: str | None = flag_field("model", "source", None,
        "The model to start from: a Hugging Face name, NAME@REVISION or folder, a KerasNLP preset "
        "name or folder, a TF1 or TF2 checkpoint, or an earlier job's model/.",
        aliases=("init_checkpoint",), default_text="chosen for your own table")
    bert_config_file: str | None = flag_field("model", "path", None,
        "The model's sizes, for a checkpoint that has no config. Alone, it means random weights.")
    vocab_file: str | None = flag_field("model", "path", None,
        "The WordPiece vocabulary.", default_text="the checkpoint's")
    do_lower_case: bool | None = flag_field("model", "boolean", None,
        "Lower-case the text and strip its accents.", default_text="the checkpoint's")
    legacy: bool = False  # see `JobSettings.as_legacy`


@dataclass(frozen=True)
class TrainingSettings:
    """The schedule, the optimizer and the arithmetic of the training step."""

    num_train_epochs: float = flag_field("training", "float", 3.0,
        "Passes over the data; fractions are allowed.", above=0)
    max_steps: int | None = flag_field("training", "integer", None,
        "Steps to train, in place of num_train_epochs. The schedule spans them.", minimum=1)
    train_batch_size: int = flag_field("training", "integer", 32,
        "Examples in a step, over all devices.", minimum=1)
    learning_rate: float = flag_field("training", "float", 5e-5, "The peak learning rate.", above=0)
    end_lr: float = flag_field("training", "float", 0.0,
        "The learning rate that the linear decay ends at.", minimum=0)
    warmup_proportion: float = flag_field("training", "float", 0.1,
        "The share of the steps over which the learning rate rises.", minimum=0, maximum=1)
    optimizer: str = flag_field("training", "choice", "adamw", "The update rule.",
        aliases=("optimizer_type",), choices=("adamw", "adam", "adamax", "nadam", "lazy_adam"))
    weight_decay: float = flag_field("training", "float", 0.01,
        "Decoupled decay of all weights but biases and layer norms.", minimum=0,
        default_text="0.01 for adamw, else 0")
    max_grad_norm: float = flag_field("training", "float", 1.0,
        "Clip the gradient to this norm; 0 does not clip.", minimum=0)
    dropout_rate: float | None = flag_field("training", "float", None,
        "The rate of every dropout.", minimum=0, below=1, default_text="the config's")
    pooling: str | None = flag_field("training", "choice", None,
        "What the head reads: the [CLS] token, or the mean of all tokens. The huggingface export "
        "cannot hold mean.", choices=("cls", "mean"),
        default_text="the trained model's own; on few rows a sentence encoder's; else cls")
    freeze_layers: float = flag_field("training", "float", 0.0,
        "Freeze the embeddings and this many of the lowest layers. Below 1 it is a share of the "
        "layers, rounded down; 0 trains everything.", minimum=0)
    frozen_cache_gb: float = flag_field("training", "float", 2.0,
        "Memory for the frozen layers' output, which is then computed only once. It never changes "
        "the result.", minimum=0, maximum=1_000_000, decides=False)
    seed: int = flag_field("training", "integer", 0,
        "Seeds the new head, the shuffle, dropout and the held-out rows.",
        minimum=0, maximum=2**31 - 1)
    pack: bool = flag_field("training", "boolean", True,
        "Train without padding. --nopack trains the stock BertBackbone on padded batches.")
    precision: str = flag_field("training", "choice", "auto",
        "The operand type of training's large matmuls. auto is the fastest that suits the "
        "processor and the model.", choices=("auto", "float32", "int16", "int8",
        "int8_backward", "bfloat16"),
        first_default="float32")
    gradients: str = flag_field("training", "choice", "auto",
        "sampled leaves most tokens with a small gradient out of the backward pass, without bias. "
        "auto samples on the native kernels, except for a large model on under 8,000 examples, "
        "and for an encoder on pairs with scores.",
        choices=("auto", "exact", "sampled"), first_default="exact")
    kernels: str = flag_field("training", "choice", "auto",
        "native runs kjbert's C kernels, and stops if they are not built. xla runs the same "
        "operations in plain JAX. auto is native where possible.",
        choices=("auto", "native", "xla"), decides=False)
    scale_loss: bool = flag_field("training", "boolean", False,
        "Changes nothing, and the log says so: the loss is always divided by the global batch.")
    use_keras_compile_fit: bool = flag_field("training", "boolean", False,
        "Train through Keras's compile() and fit().", decides=False)
    steps_per_loop: int = flag_field("training", "integer", 200,
        "Steps between log lines and summaries. It never changes the weights.", minimum=1,
        aliases=("iterations_per_loop",), decides=False)

    @property
    def has_replicas(self) -> bool:
        """Whether each device holds its own copy of the weights, as it does under XLA's kernels."""
        return self.kernels == "xla" or not self.pack

    def applied_to(self, architecture: "Architecture") -> "Architecture":
        """Return `architecture` with these settings' pooling and dropout, or refuse a misfit."""
        if self.freeze_layers > (depth := architecture.num_hidden_layers):
            raise InputError(
                f"--freeze_layers={self.freeze_layers:g}, but the model has only {depth} layers. "
                "Lower it, or give a share of the layers, such as 0.5."
            )
        from kjbert.model.families import family_of  # it loads NumPy too

        family = family_of(architecture)
        if family.shares_layers and 1 < self.frozen_blocks(architecture) <= depth:
            raise InputError(
                f"--freeze_layers={self.freeze_layers:g}, but {family.title}'s layers all have the "
                f"same weights. Freeze them all with --freeze_layers={depth}, or leave it out."
            )
        architecture = replace(architecture, pooling=self.pooling or architecture.pooling)
        if (rate := self.dropout_rate) is None:
            return architecture
        if architecture.classifier_dropout is not None:
            architecture = replace(architecture, classifier_dropout=rate)
        return replace(architecture, hidden_dropout_prob=rate, attention_probs_dropout_prob=rate)

    def frozen_blocks(self, architecture: "Architecture") -> int:
        """Return how many blocks are frozen. The embeddings count as one, as each layer does."""
        layers = self.freeze_layers
        if layers < 1:
            layers = round(layers * architecture.num_hidden_layers, 6)
        return 1 + int(layers) if self.freeze_layers else 0


@dataclass(frozen=True)
class CoreSettings:
    """How many cores, devices and threads a process uses. 0 leaves a number to kjbert."""

    num_cores: int = flag_field("cores", "integer", 0,
        "Cores to use; 0 is all that the CPU affinity and quota allow.", minimum=0)
    num_devices: int = flag_field("cores", "integer", 0,
        "The virtual devices that share a batch; 0 is automatic.", minimum=0, maximum=1024,
        aliases=("inter_op_parallelism_threads",))
    intra_op_parallelism_threads: int = flag_field("cores", "integer", 0,
        "The size of XLA's thread pool; 0 is automatic.", minimum=0)
    log_device_placement: bool = flag_field("cores", "boolean", False,
        "Log which device holds what.")


@dataclass(frozen=True)
class ValidationSettings:
    """When a job validates, and what it does with the scores."""

    eval_batch_size: int = flag_field("validation", "integer", 32,
        "Without the native kernels, the most examples that a device scores at a time, kept "
        "between 32 and 128. It never changes a score.", minimum=1)
    predict_batch_size: int | None = flag_field("validation", "integer", None,
        "The same for predictions. The native kernels take about 384 tokens at a time instead.",
        minimum=1, default_text="eval_batch_size")
    overlap_eval: bool | None = flag_field("validation", "boolean", None,
        "Validate while training goes on.", default_text="true")
    num_eval_per_epoch: float = flag_field("validation", "number", 1,
        "Validations in an epoch; 0.25 is one in four epochs. The last step always has one.",
        above=0, decides=True)
    num_folds: int | None = flag_field("validation", "integer", None,
        "Cross-validate in this many folds, and then train on all rows.", minimum=2, maximum=100,
        decides=True, default_text="with --recipe=auto, 3 or 5 on few rows")
    best_metric: str | None = flag_field("validation", "string", None,
        "Export the model that validates best by this metric, rather than the last. Its validation "
        "score is then optimistic, and is marked so.", decides=True)
    early_stopping_patience: int = flag_field("validation", "integer", 0,
        "Stop after this many validations without a gain; 0 never stops early.", minimum=0,
        decides=True)


@dataclass(frozen=True)
class OutputSettings:
    """What a job writes, and where."""

    job_dir: str = flag_field("job", "path", "", "The folder where everything is written.",
        spelling="job-dir", aliases=("model_dir", "output_dir"),
        default_text="runs/NAME, after the training file")
    save_checkpoints_steps: int = flag_field("saving", "integer", 1000,
        "Steps between checkpoints.", minimum=1)
    keep_checkpoints: int = flag_field("saving", "integer", 2,
        "How many of the latest checkpoints are kept.", minimum=1)
    overwrite: bool = flag_field("saving", "boolean", False,
        "Replace the run that the job directory holds.")
    export_formats: tuple[str, ...] | None = flag_field("saving", "list", None,
        "Formats to write besides the KerasNLP preset, or none.",
        choices=("huggingface", "onnx", "onnx_int8", "saved_model"),
        default_text="saved_model after a TF checkpoint, else none")
    model_export_path: str | None = flag_field("saving", "path", None,
        "A further folder to write the SavedModel to.")
# fmt: on


@dataclass(frozen=True)
class Stages:
    """What a job does, from `mode` or from `do_train`, `do_eval` and `do_predict`."""

    train: bool = True
    evaluate: bool = True
    predict: bool = False
    export_only: bool = False


@dataclass(frozen=True)
class JobSettings:
    """All settings of one job, in sections. Pass a part only the section that it needs."""

    stages: Stages = field(default_factory=Stages)
    data: DataSettings = field(default_factory=DataSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    training: TrainingSettings = field(default_factory=TrainingSettings)
    cores: CoreSettings = field(default_factory=CoreSettings)
    validation: ValidationSettings = field(default_factory=ValidationSettings)
    output: OutputSettings = field(default_factory=OutputSettings)
    # The flags that the user left unset. A stored run or the recipe may choose their values.
    unset: frozenset[str] = field(default=frozenset(), compare=False)

    @property
    def leaves_selection_open(self) -> bool:
        """Whether no flag says which model to export, so that the recipe may choose the best."""
        chosen = self.validation.best_metric or self.validation.early_stopping_patience
        return not (chosen or self.data.legacy)

    @property
    def leaves_model_open(self) -> bool:
        """Whether the job trains on a user's own rows with no model named, for kjbert to choose."""
        data, model = self.data, self.model
        is_own = (data.train_dataset_path or data.tfds_name) and not data.task_name
        is_named = model.initial_checkpoint or model.bert_config_file or model.vocab_file
        return bool(self.stages.train and is_own and data.recipe != "classic" and not is_named)

    def as_legacy(self, legacy: bool) -> "JobSettings":
        """Return the settings with `legacy` set for the data and the model.

        It is true for a stored job that began with a job.json of version 1 or 2. Its data and its
        model are then read by the rules of that time, since its checksums depend on them.
        """
        data, model = replace(self.data, legacy=legacy), replace(self.model, legacy=legacy)
        return replace(self, data=data, model=model)
