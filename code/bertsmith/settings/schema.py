"""Every setting, once. The flags and docs/reference.md are derived from this class."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationInfo,
    field_serializer,
    field_validator,
)

from bertsmith.settings import values
from bertsmith.settings.by_target import BY_TARGET_KEYS, SOLE, ByTarget

Switch = Annotated[bool, BeforeValidator(values.read_switch)]
Integer = Annotated[int, BeforeValidator(values.read_integer)]
Number = Annotated[float, BeforeValidator(values.read_number)]
Text = Annotated[str, BeforeValidator(values.read_text)]
Names = Annotated[tuple[str, ...], BeforeValidator(values.read_names)]
Columns = Annotated[tuple[str, ...], BeforeValidator(values.read_any_names)]
Shares = Annotated[dict[str, float], BeforeValidator(values.read_shares)]
Renames = Annotated[dict[str, str], BeforeValidator(values.read_renames)]
Tasks = Annotated[dict[str, str], BeforeValidator(values.read_targets)]
Choice = BeforeValidator(values.read_choice)

LongText = Literal["truncate", "head_tail", "windows"]
PairEncoding = Literal["together", "apart"]
Quoting = Literal["double", "backslash", "none"]
LrSchedule = Literal["none", "warmup_constant", "warmup_linear", "warmup_cosine", "warmup_cosine_hard_restarts"]

DEFAULT_BATCH_SIZE = 32
DEFAULT_EPOCHS = 3
DEFAULT_FOLDS = 5
DEFAULT_LENGTH = 512
MAX_WINDOWS = 1024
LITTLE_DATA = 2000  # training rows
MODEL_KEYS = ("model_name", "finetuned_model", "model_config_file", "tokenizer_name")
SIDE_KEYS = ("unlabelled_file", "weak_file", "corrections_file")  # rows beside those of the splits
FILE_KEYS = ("train_file", "val_file", "test_file", "label_file", "label_descriptions", "jsonl_file", *SIDE_KEYS)
# Those that `predict` takes too.
READING_KEYS = ("text_col", "text_pair_col", "id_col", "header", "encoding", "delimiter", "quoting")
EVALUATE_KEYS = (*READING_KEYS, "label_col", "label_separator", "label_file", "label_map", "offset_unit", "min_score")


# `--help` lists these first, and then the rest in groups. Each group runs from the setting named here to the next.
COMMON_KEYS = (
    "text_col",
    "label_col",
    "val_file",
    "test_file",
    "model_name",
    "epochs",
    "lr",
    "global_batch_size",
    "max_seq_length",
    "task",
)
GROUP_STARTS = {
    "task": "data",
    "unlabelled_file": "getting and keeping labels",
    "header": "file format",
    "model_name": "model",
    "mlm": "language models",
    "epochs": "training",
    "target_precision": "after training",
    "processes": "hardware and speed",
    "run_text": "from fast-bert",
    "do_lower_case": "from fast-bert, with no effect",
}


class Conventions(BaseModel):
    """What a job does where no setting decides. A model and a checkpoint keep the ones that they began with."""

    model_config = ConfigDict(frozen=True)

    numeric_labels: bool = False  # the task's: whether label_col holds quantities
    warmup_parts: int = Field(default=10, ge=1)  # without warmup_steps, the first of so many parts of a fit warms up

    # These differ only for what an earlier release stored.
    special_tokens_as_text: bool = True  # a [SEP] in a text
    class_names: bool = True  # whether a Parquet file's class ids are read as their names
    label_names: bool = True  # whether a label's name describes it
    exponents_in_text: bool = False  # whether a JSON number gets its e0 even where it is read as text too
    placeholders_in_val: bool = False  # whether NA and the like are a class in the validation file
    scores_repeats: bool = False  # whether a corpus's validation lines count even if the training text has them
    keeps_top_epoch: bool = False  # whether the best score wins even by a lead within noise
    whole_sentence_encoder: bool = True  # whether all that sentence-transformers records counts, or only a mean
    shifts_prior: bool = True  # whether a single-label decision may lean toward the rare classes
    class_axes: bool = True  # whether an out-of-scope score allows for how a class's own rows vary
    saves_effort: bool = True  # whether validation may freeze more layers, and end fine-tuning early


class Settings(BaseModel):
    """None means "not given": the plan then derives the value from the data, the model or the hardware."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=(), use_attribute_docstrings=True)
    _conventions: Conventions = PrivateAttr(default=Conventions())

    task: Annotated[str, Choice] = "classification"
    """What to train: `classification`, [`regression`](tasks.md#regression), `ner` for [entities](tasks.md#entities),
    `masked_lm` or `causal_lm`. Giving `mlm` or another language-model setting also selects one."""

    train_file: Text | None = None
    """The training rows: a file, a glob or a folder of parts. Default: `train.csv`, `train.jsonl` and so on."""
    val_file: Text | None = None
    """The validation rows. Default: the `validation` channel or a file such as `val.csv`. Without either,
    some training rows are held out."""
    test_file: Text | None = None
    """Rows to predict with the final model, and to score if they have labels. Default: the `test` channel."""
    label_file: Text | None = None
    """A file with one label per line, which fixes the set of labels and their order.
    Default: `labels.csv` if it exists."""
    label_descriptions: Text | None = None
    """A file that [describes each label](data.md#describing-labels), with the columns `label` and
    `description`. Default: a label whose name is made of words describes itself."""
    train_size: Number = Field(0.9, gt=0, le=1)
    """The share of rows kept for training when there is no validation file."""
    folds: Integer | None = Field(None, ge=0, le=20)
    """[Cross-validate](training.md#little-data) in this many folds, up to 20, then train on all rows. 0
    holds rows out instead. Default: 5 for up to 2,000 rows with no validation file, `train_size` or
    `early_stopping_patience`."""
    group_col: Text | None = None
    """A column such as a customer or a thread. Rows that share a value are all held out, or all trained on."""
    text_col: Names = ("text",)
    """The column of text, or a list of columns to join."""
    text_pair_col: Text | None = None
    """A second column of text, for sentence-pair tasks."""
    numeric_cols: Columns = ()
    """Columns of numbers, to use as inputs in addition to the text."""
    categorical_cols: Columns = ()
    """Columns of categories, to use as inputs in addition to the text."""
    label_col: Names = ("label",)
    """The column of labels, or a list of 0/1 columns."""
    targets: Tasks | None = None
    """Columns to [answer at once](targets.md), in place of `label_col`: a list, or an object that gives each its task,
    `classification` or `regression`. Retraining inherits it."""
    id_col: Text | None = None
    """A column to copy into the prediction files."""
    multi_label: Switch | None = None
    """Whether a row may have several labels. Default: [detected](data.md#labels)."""
    label_separator: Text | None = None
    """The character between several labels in one cell. Default: detected."""
    offset_unit: Annotated[Literal["auto", "code_points", "utf-16"], Choice] = "auto"
    """What the [offsets of entities](tasks.md#offsets) count. The two differ only after an emoji or the like.
    Either also says that they start from 0, and leave out their end."""

    unlabelled_file: Text | None = None
    """Texts with [no labels](labelling.md). `to_label.csv` is chosen from them, and the model learns from them where
    that helps. With no labelled rows, this may be the training file."""
    label_budget: Integer = Field(100, ge=1, le=5000)
    """The number of rows in `to_label.csv`, up to 5,000."""
    weak_file: Text | None = None
    """Rows with [labels or probabilities from a large model or a rule](labelling.md#labels-from-a-larger-model).
    They are trained on, and never scored."""
    corrections_file: Text | None = None
    """An [edited `suspect_labels.csv`](labelling.md#correcting-labels), whose labels replace those of the same rows."""
    label_map: Renames | None = None
    """Such as `{"old": "new"}`: [renames and merges labels](labelling.md#renaming-and-merging-labels), in the rows and
    in an earlier model. For entities, `{"OTHER": "O"}` says that a tag or type is none."""

    header: Switch | None = None
    """Whether the files have a header. Without one, columns are named `0`, `1`, ... Default: detected."""
    encoding: Annotated[str, BeforeValidator(values.read_encoding)] | None = None
    """The files' encoding, such as `utf-8` or `cp1251`. Default: detected."""
    delimiter: Annotated[str, BeforeValidator(values.read_delimiter)] | None = None
    """What separates fields: one character, or `tab`. Default: detected."""
    quoting: Annotated[Quoting, Choice] | None = None
    """How a quote is written inside a quoted CSV field: `double` for "", or `backslash` if a backslash comes before it.
    With `none`, fields are never quoted, and quotes are part of the text. Default: detected."""

    model_name: Text = "sentence-transformers/all-MiniLM-L6-v2"
    """The model to start from: a Hugging Face Hub name, a model baked into the image, or a folder.
    Default: [chosen by the job](training.md#choosing-a-model). Language models have
    [their own default](tasks.md#language-models)."""
    model_candidates: Columns = ()
    """A list of models to [choose from](training.md#choosing-a-model), in place of `model_name`. The one whose
    linear probe validates best is trained."""
    pooling: Annotated[Literal["auto", "mean", "first"], Choice] = "auto"
    """Whether a classifier's head reads the mean of a text's tokens, or the first one. `auto` pools a
    sentence-transformers model as it was trained, with its dense layer, and leaves any other model as it is."""
    layers: Integer | None = Field(None, ge=1)
    """Keeps only the encoder's first so many layers, for a smaller and quicker model. Default: chosen along with the
    model if none is named, and otherwise all."""
    frozen_layers: Integer | None = Field(None, ge=0)
    """Leaves the embeddings and the lowest so many layers as they are, which makes training quicker. Default: chosen
    if no model is named, and otherwise 0, which trains them all."""
    pair_encoding: Annotated[PairEncoding, Choice] | None = None
    """For regression on pairs: whether the encoder reads the two texts `together`, or each one `apart`, for a value
    that follows their [cosine similarity](tasks.md#sentence-similarity). Default: chosen along with the model if none
    is named, and otherwise `together`. Retraining inherits it."""
    model_config_file: Text | None = None
    """A transformers `config.json`, to train from scratch."""
    tokenizer_name: Text | None = None
    """The tokenizer, as a Hub name or a folder. Default: the model's own."""
    finetuned_model: Text | None = None
    """Starting weights: a folder, archive or weights file under `finetuned/` in the data folder."""
    max_seq_length: Integer | None = Field(None, ge=3)
    """The maximum number of tokens read from each text. Default: 512, or the model's limit if that is lower."""
    long_text: Annotated[LongText, Choice] | None = None
    """How the model [reads a text](data.md#long-texts) that is longer than `max_seq_length`. Default: `windows`, but
    `truncate` if `max_seq_length` is given without `max_windows`. `ner` uses `windows` even then."""
    max_windows: Integer = Field(16, ge=1, le=MAX_WINDOWS)
    """The maximum number of windows per text, when `long_text` is `windows`. For `ner` the default is 1,024."""
    dropout: Number | None = Field(None, ge=0, lt=1)
    """Overrides every dropout rate of the model, for this run. Default: 0 if `pair_encoding` is `apart`."""
    head_init: Annotated[Literal["probe", "random"], Choice] = "probe"
    """How a new head is initialized. `probe` fits a linear probe on the frozen encoder's features
    before fine-tuning."""
    lora_rank: Integer | None = Field(None, ge=0, le=1024)
    """Trains [low-rank adapters](training.md#large-models) of this rank, such as 16, and the head. The other weights
    stay frozen, and the saved model is merged. Default, or 0: all weights are trained."""

    mlm: Switch | None = None
    """fast-bert's way to choose the task: true is `masked_lm`, and false `causal_lm`."""
    mlm_probability: Number = Field(0.15, gt=0, le=1)
    """The share of each row's tokens that a masked model must recover."""
    line_by_line: Switch = False
    """Whether each line is a row. Otherwise the text is concatenated and cut into blocks."""
    block_size: Integer | None = Field(None, ge=-1)
    """Tokens per row, overriding `max_seq_length`. -1 means `max_seq_length` if that is given, and otherwise the
    model's limit."""

    epochs: Integer | None = Field(None, ge=0)
    """Passes over the training rows; 0 fits only the linear probe. Default: 3, or as many as `max_steps` needs.
    `ner` runs [more on little data](tasks.md#entities). It is 0 [with no labels, or mostly weak ones](labelling.md)."""
    max_steps: Integer | None = Field(None, ge=1)
    """Stop after this many updates (optimizer steps)."""
    global_batch_size: Integer | None = Field(None, ge=1)
    """The batch size: rows per update, however many GPUs there are. Default: 32, or 16 for `ner` and regression on
    pairs that are encoded together, unless `train_batch_size` is given."""
    train_batch_size: Integer | None = Field(None, ge=1)
    """The maximum rows per forward pass on each replica (one process, usually one GPU). Without
    `global_batch_size`, the batch size is this times the replicas times `grad_accumulation_steps`."""
    grad_accumulation_steps: Integer = Field(1, ge=1)
    """The number of forward passes into which each replica splits its part of a batch."""
    optimizer_type: Annotated[Literal["adamw", "lamb", "sgd"], Choice] = "adamw"
    """The optimizer. The gradient norm is always clipped to 1."""
    lr: Number | None = Field(None, gt=0)
    """The peak learning rate. Default: by the model's size. For AdamW it is 5e-5 for a small model such as MiniLM,
    2e-5 for a base one and 1e-5 for a large one. With fewer than 20,000 rows it rises, to at most three times
    that. `ner` gets twice as much, and a language model 5e-5.
    Training from scratch gets 5e-4 for a small model and 1e-4 for others. With `lora_rank`
    it is ten times as much, up to 1e-3. LAMB gets 2e-3, and SGD 1e-2."""
    lr_schedule: Annotated[LrSchedule, Choice] = "warmup_linear"
    """How the learning rate changes over the run."""
    warmup_steps: Integer | None = Field(None, ge=0)
    """Updates over which the learning rate rises from zero. Default: a tenth of the run."""
    weight_decay: Number = Field(0.0, ge=0)
    """Applies to weight matrices, not to biases or norms."""
    label_smoothing: Number = Field(0.0, ge=0, lt=1)
    """For single-label fine-tuning, as in torch's `CrossEntropyLoss`."""
    class_weights: Annotated[Literal["none", "balanced"], Choice] = "none"
    """`balanced` gives each class the same total weight in the loss. For multi-label, it gives each label's
    positive rows the same total weight as its negative ones."""
    early_stopping_patience: Integer | None = Field(None, ge=1)
    """Stop after this many epochs in a row without a better validation score."""
    random_state: Integer = Field(42, ge=0, lt=2**53)
    """Seeds the held-out rows, the order of rows, the new head and dropout."""
    logging_steps: Integer = Field(50, ge=0)
    """Log the training loss every so many updates. 0 turns that off."""
    mlflow_uri: Annotated[str, BeforeValidator(values.read_mlflow_uri)] | None = None
    """An [MLflow server](training.md#mlflow) to log the settings, the metrics and the model card to: its URL, or the
    ARN of one in SageMaker."""
    checkpoint_steps: Integer | None = Field(None, ge=1)
    """Updates between checkpoints. Default: one every five minutes."""

    target_precision: Number | None = Field(None, ge=0, le=1)
    """Makes the model abstain on its least confident rows, so that this share of its answers is right. Retraining
    inherits it, and 0 turns it off."""
    min_label_precision: Number | None = Field(None, ge=0, le=1)
    """For multi-label: each label's [threshold](scores.md#calibration-and-thresholds) is the lowest at which this
    share of the rows that get the label are right. Retraining inherits it, and 0 turns it off."""
    target_recall: Shares | None = None
    """Such as `{"toxic": 0.9}`: makes the model [find](scores.md#finding-a-rare-label) at least this share of each
    of these labels' rows. Retraining inherits it, and 0 turns it off."""
    min_score: Number | None = Field(None, ge=0, le=1)
    """Fails the job, and saves no model, if the score in the report is lower. That is macro F1 for a classifier,
    micro F1 for `ner`, and the Spearman correlation for `regression`."""
    quantize: Switch = False
    """Also exports an [int8 model](serving.md#engines), which a CPU then uses if it costs under 0.005 of macro F1,
    or under 0.5% of RMSE."""

    processes: Integer | None = Field(None, ge=1, le=256)
    """Training processes (replicas) per host. Default: one per GPU, or one on a CPU."""
    precision: Annotated[Literal["auto", "fp32", "fp16", "bf16"], Choice] = "auto"
    """`auto` is bf16 on a GPU that has it, fp16 with loss scaling on an older one, and fp32 on a CPU."""
    fp16: Switch | None = None
    """On a GPU with `precision` auto: true means fp16 and false means fp32."""
    fast_path: Switch = True
    """Use the faster, padding-free forward pass where the model has one. False always uses transformers' own."""
    compile: Switch = False
    """Runs the fast path's dense layers through `torch.compile`, which needs a C++ compiler."""
    gradient_checkpointing: Switch = False
    """Saves memory by running each layer's forward pass twice. The result stays the same."""

    run_text: Text | None = None
    """A name for the run, stored with the model."""
    jsonl_file: Text | None = None
    """The training file of fast-bert's entity image. It selects the task `ner`, and a `train_size` of 0.8."""
    model_type: Text | None = None
    """Gives a warning if it differs from the checkpoint's type. From scratch, it is used if the config has none."""
    do_lower_case: Switch | None = None
    """No effect: the checkpoint's tokenizer decides."""
    use_fast_tokenizer: Switch | None = None
    """No effect."""
    fp16_opt_level: Text | None = None
    """No effect."""

    @field_validator(*BY_TARGET_KEYS, mode="wrap")
    @classmethod
    def _read_each(cls, value: object, read: Callable[[object], Any], info: ValidationInfo) -> Any:
        given = values.read_by_target(value, is_object_itself=info.field_name in ("target_recall", "label_map"))
        return read(value) if given is None else ByTarget({target: read(each) for target, each in given.items()})

    @field_serializer(*BY_TARGET_KEYS, mode="wrap")
    def _write_each(self, value: object, write: Callable[[object], Any]) -> Any:
        return dict(value) if isinstance(value, ByTarget) else write(value)

    @property
    def by_target(self) -> dict[str, "Settings"]:
        """For each target, the settings of a job that had no other."""
        targets = self.targets or {}
        return {column: self.of_target(column) for column in targets} if len(targets) > 1 else {SOLE: self}

    def of_target(self, column: str) -> "Settings":
        assert self.targets
        task = self.targets[column]
        own = {key: each.get(column, Settings.model_fields[key].default) for key, each in self.given_by_target.items()}
        settings = self.model_copy(update={**own, "task": task, "label_col": (column,), "targets": {column: task}})
        return settings.following(self.conventions.model_copy(update={"numeric_labels": task == "regression"}))

    @property
    def given_by_target(self) -> dict[str, ByTarget]:
        return {key: value for key in BY_TARGET_KEYS if isinstance(value := getattr(self, key), ByTarget)}

    @property
    def label_files(self) -> set[str]:
        """All that list or describe labels."""
        given = (self.label_file, self.label_descriptions)
        names = (name for each in given for name in (each.values() if isinstance(each, ByTarget) else [each]))
        return set(filter(None, names))

    @property
    def input_cols(self) -> tuple[str, ...]:
        return (*self.text_col, *filter(None, [self.text_pair_col]), *self.numeric_cols, *self.categorical_cols)

    @property
    def number_cols(self) -> tuple[str, ...]:
        numeric = (own for own in self.by_target.values() if own.conventions.numeric_labels)
        return (*self.numeric_cols, *(column for own in numeric for column in own.label_col))

    @property
    def conventions(self) -> Conventions:
        return self._conventions

    def following(self, conventions: Conventions) -> "Settings":
        copy = self.model_copy()
        copy._conventions = conventions
        return copy
