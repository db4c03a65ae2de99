"""The settings of a job. Each field has the name of its flag."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from kjbert.errors import InputError

if TYPE_CHECKING:  # it loads NumPy, which --help does without
    from kjbert.model.spec import Architecture


@dataclass(frozen=True)
class DataSettings:
    task_name: str | None = None
    data_dir: str | None = None
    tfds_name: str | None = None
    tfds_data_dir: str | None = None
    train_dataset_path: str | None = None
    eval_dataset_path: str | None = None
    test_dataset_path: str | None = None
    input_meta_data_path: str | None = None
    max_seq_length: int | None = None  # None: the records' or the trained model's own, else 128
    text_columns: tuple[str, ...] = ()
    label_column: str | None = None
    id_column: str | None = None
    problem_type: str | None = None
    label_separator: str | None = None
    validation_fraction: float = 0.1
    class_weights: str | None = None
    truncation: str | None = None  # None: the trained model's own, else "head"
    skip_bad_rows: bool = False
    encoding: str | None = None
    sheet: str | None = None
    # These are None where the task's own hold.
    doc_stride: int | None = None
    max_query_length: int | None = None
    max_answer_length: int | None = None
    n_best_size: int | None = None
    version_2_with_negative: bool | None = None
    null_score_diff_threshold: float | None = None
    teacher: str | None = None
    unlabelled_dataset_path: str | None = None
    old_classes: str = "auto"
    recipe: str | None = None  # None: "auto" for a user's own rows, else "classic"
    legacy: bool = False  # not a flag: see `JobSettings.as_legacy`


@dataclass(frozen=True)
class ModelSettings:
    initial_checkpoint: str | None = None
    bert_config_file: str | None = None
    vocab_file: str | None = None
    do_lower_case: bool | None = None
    legacy: bool = False  # not a flag: see `JobSettings.as_legacy`


@dataclass(frozen=True)
class TrainingSettings:
    num_train_epochs: float = 3.0
    max_steps: int | None = None
    train_batch_size: int = 32  # global; already N·b where per_device_batch_size was given
    learning_rate: float = 5e-5
    end_lr: float = 0.0
    warmup_proportion: float = 0.1
    optimizer: str = "adamw"
    weight_decay: float = 0.01  # already 0 where it was not given and the optimizer is not adamw
    max_grad_norm: float = 1.0  # 0: no clipping
    dropout_rate: float | None = None
    pooling: str | None = None  # None: the trained model's own, else "cls"
    freeze_layers: float = 0.0  # below 1: a share of the model's layers
    frozen_cache_gb: float = 2.0
    seed: int = 0
    pack: bool = True
    precision: str = "auto"
    gradients: str = "auto"
    kernels: str = "auto"
    scale_loss: bool = False
    use_keras_compile_fit: bool = False
    steps_per_loop: int = 200

    @property
    def has_replicas(self) -> bool:
        """Whether each device holds its own copy of the weights, as it does under XLA's kernels."""
        return self.kernels == "xla" or not self.pack

    def applied_to(self, architecture: "Architecture") -> "Architecture":
        """The model as these settings train it. Settings that do not fit it are refused."""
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
        """How many parts do not train: 0, or 1 for the embeddings and 1 for each frozen layer."""
        asked, depth = self.freeze_layers, architecture.num_hidden_layers
        return 1 + int(asked if asked >= 1 else round(asked * depth, 6)) if asked else 0


@dataclass(frozen=True)
class CoreSettings:
    """0 means automatic."""

    num_cores: int = 0
    num_devices: int = 0
    intra_op_parallelism_threads: int = 0
    log_device_placement: bool = False


@dataclass(frozen=True)
class HostSettings:
    coordinator_address: str | None = None
    num_processes: int = 1
    process_id: int = 0

    @property
    def coordinator(self) -> tuple[str, int]:
        """The host and the port. A ValueError says that the address is not HOST:PORT."""
        host, _, port = (self.coordinator_address or "").rpartition(":")
        host = host.strip("[]")
        if not host.encode("idna") or not 0 < int(port) < 65536:
            raise ValueError(self.coordinator_address)
        return host, int(port)


@dataclass(frozen=True)
class ValidationSettings:
    eval_batch_size: int = 32
    predict_batch_size: int | None = None  # None: eval_batch_size
    overlap_eval: bool | None = None  # None: true
    num_eval_per_epoch: float = 1
    num_folds: int | None = None
    best_metric: str | None = None
    early_stopping_patience: int = 0  # 0: never stop early


@dataclass(frozen=True)
class OutputSettings:
    job_dir: str = ""
    overwrite: bool = False
    save_checkpoints_steps: int = 1000
    keep_checkpoints: int = 2
    export_formats: tuple[str, ...] | None = None  # None: saved_model after a TF checkpoint
    model_export_path: str | None = None


@dataclass(frozen=True)
class Stages:
    """What a job does, from `mode` or from `do_train`, `do_eval` and `do_predict`."""

    train: bool = True
    evaluate: bool = True
    predict: bool = False
    export_only: bool = False


@dataclass(frozen=True)
class Origin:
    """Where the values came from."""

    unset: frozenset[str] = frozenset()  # flags that were not given, so a stored run may set them


@dataclass(frozen=True)
class JobSettings:
    stages: Stages = field(default_factory=Stages)
    data: DataSettings = field(default_factory=DataSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    training: TrainingSettings = field(default_factory=TrainingSettings)
    cores: CoreSettings = field(default_factory=CoreSettings)
    hosts: HostSettings = field(default_factory=HostSettings)
    validation: ValidationSettings = field(default_factory=ValidationSettings)
    output: OutputSettings = field(default_factory=OutputSettings)
    origin: Origin = field(default_factory=Origin, compare=False)

    @property
    def leaves_selection_open(self) -> bool:
        """Whether the recipe may choose the model to export, since no flag says how."""
        checks = self.validation
        return not (checks.best_metric or checks.early_stopping_patience or self.data.legacy)

    def as_legacy(self, legacy: bool) -> "JobSettings":
        """Return the settings with `legacy` set for the data and the model.

        It is true for a stored job that began with a job.json of version 1 or 2. Its data and its
        model are then read by the rules of that time, since its checksums depend on them.
        """
        data, model = replace(self.data, legacy=legacy), replace(self.model, legacy=legacy)
        return replace(self, data=data, model=model)
