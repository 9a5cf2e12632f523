"""How a sentence-transformers model makes a text's embedding, and how much of that a classifier can keep. No torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from bertsmith.errors import Findings, UserError, quote
from bertsmith.files import read_json_object
from bertsmith.models.config import POOLED_FAMILIES, model_types
from bertsmith.models.folders import WEIGHT_NAMES
from bertsmith.settings.schema import Settings

Pooling = Literal["auto", "mean", "first"]
DenseKind = Literal["none", "linear", "tanh"]
Content = TypeVar("Content")

# As most checkpoints record a mode.
MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# The second differs from the mean only in its length, which the head's norm takes out.
POOLING_OF_MODE: dict[str, Pooling] = {"mean": "mean", "mean_sqrt_len_tokens": "mean", "cls": "first"}


@dataclass(frozen=True)
class SentenceHead:
    """What goes between the pooled tokens and the output layer, in place of transformers' own dense layer."""

    kind: DenseKind = "none"
    weights: tuple[str, ...] = ()  # the Dense modules' files within the checkpoint, in order


class Module(BaseModel):
    """An entry of modules.json."""

    path: str
    type: str

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


class PoolingConfig(BaseModel):
    pooling_mode: str | list[str] = "mean"
    include_prompt: bool = True

    @property
    def modes(self) -> list[str]:
        return [self.pooling_mode] if isinstance(self.pooling_mode, str) else self.pooling_mode


class DenseConfig(BaseModel):
    in_features: int
    out_features: int
    activation_function: str = "torch.nn.modules.activation.Tanh"
    use_residual: bool = False

    @property
    def activation(self) -> str:
        return self.activation_function.rpartition(".")[2]


@dataclass(frozen=True)
class SentenceEncoder:
    folder: Path
    title: str
    config: Any  # transformers' own
    pooling: PoolingConfig
    after_pooling: list[Module]  # but a last Normalize, for which the head has a norm of its own

    @staticmethod
    def at(folder: Path, title: str, config: Any) -> "SentenceEncoder | None":
        """None for any other model, and for one that has since been given a classifier's head."""
        if any(name.endswith("SequenceClassification") for name in config.architectures or ()):
            return None
        modules = _modules(folder)
        kinds = [module.kind for module in modules]
        if "Pooling" not in kinds:
            return None
        pooling, *rest = modules[kinds.index("Pooling") :]
        if kinds[-1] == "Normalize":
            rest.pop()
        return SentenceEncoder(folder, title, config, _pooling_config(folder / pooling.path / "config.json"), rest)

    @property
    def own_pooling(self) -> Pooling | None:
        """None if the setting has no such value."""
        return POOLING_OF_MODE.get("+".join(self.pooling.modes))

    @property
    def reads_last_token(self) -> bool:
        """As transformers' classifier does for a decoder."""
        return self.pooling.modes == ["lasttoken"] and _is_decoder(self.config)

    def nearest_pooling(self, findings: Findings) -> Pooling:
        if self.reads_last_token:
            return "auto"
        pooling = (self.own_pooling or "mean") if can_pool(self.config) else "auto"
        trained = f"{self.title} was trained with {' and '.join(self.pooling.modes)} pooling"
        if pooling == "auto":
            token = (
                "last token is read" if _is_decoder(self.config) else "first token is read, by transformers' own head"
            )
            findings.note(f"{trained}, but its type cannot be saved so. Its {token}.")
        elif pooling != self.own_pooling:
            findings.note(f"{trained}, which a transformers classifier cannot do. The mean of its tokens is read.")
        return pooling

    def head(self, is_cut: bool, findings: Findings) -> SentenceHead:
        """For a job that pools as the model does."""
        if not self.after_pooling:
            return SentenceHead()
        if is_cut:
            return self.without_dense("they were trained on its last layer", findings)
        if others := [module.kind for module in self.after_pooling if module.kind != "Dense"]:
            return self.without_dense(f"a transformers classifier has no place for {others[0]}", findings)
        files = [_dense_weights(self.folder / module.path) for module in self.after_pooling]
        if None in files:
            findings.warn(
                f"{self.title} lacks the files of a Dense module that its modules.json lists, so it is used without "
                "it. Copy or download the model again, with its subfolders."
            )
            return SentenceHead()
        layers = [_read(self.folder / module.path / "config.json", DenseConfig) for module in self.after_pooling]
        if layers[0].in_features != self.config.hidden_size:
            raise UserError(
                f"The Dense module of {self.title} takes {layers[0].in_features} features, but the model gives "
                f"{self.config.hidden_size}. Copy the model again."
            )
        *inner, last = (layer.activation for layer in layers)
        is_one_layer = set(inner) <= {"Identity"} and not any(layer.use_residual for layer in layers)
        if not (is_one_layer and last in ("Identity", "Tanh")):
            return self.without_dense("a transformers classifier has only one dense layer, with a tanh", findings)
        weights = tuple(file.relative_to(self.folder).as_posix() for file in files if file)
        if last == "Identity":
            return SentenceHead("linear", weights)
        if self.config.model_type == "distilbert" or layers[-1].out_features > self.config.hidden_size:
            findings.note(f"The Dense module of {self.title} is used without its tanh, which this model cannot save.")
            return SentenceHead("linear", weights)
        return SentenceHead("tanh", weights)

    def without_dense(self, reason: str, findings: Findings) -> SentenceHead:
        if self.after_pooling:
            findings.note(f"The modules that follow the pooling of {self.title} are left out, because {reason}.")
        return SentenceHead()


def can_pool(config: Any) -> bool:
    return config.model_type in (*POOLED_FAMILIES, "modernbert") and not getattr(config, "is_decoder", False)


def choose_pooling(
    settings: Settings, encoder: SentenceEncoder | None, config: Any, title: str, findings: Findings
) -> Pooling:
    """Where it stays `auto`, that leaves the model as it is, which keeps a trained head usable."""
    if settings.pair_encoding == "apart":  # only the encoder is saved, so any type can be pooled either way
        usual = (encoder.own_pooling if encoder else None) or "mean"
        return usual if settings.pooling == "auto" else settings.pooling
    if settings.pooling == "mean" and not can_pool(config):
        raise UserError(
            f"pooling is mean, but {title} is of the type {quote(config.model_type)}, which cannot be saved that way. "
            "Leave pooling out, or choose a BERT, DistilBERT, RoBERTa, XLM-R or ModernBERT model."
        )
    if settings.pooling != "auto" or encoder is None:
        return settings.pooling
    if settings.conventions.whole_sentence_encoder or "mean" in encoder.pooling.modes:
        return encoder.nearest_pooling(findings)
    return "auto"


def choose_head(
    settings: Settings, encoder: SentenceEncoder | None, is_cut: bool, findings: Findings
) -> SentenceHead | None:
    """Given the final pooling. None leaves the head that this pooling gives any other model."""
    if not (encoder and settings.conventions.whole_sentence_encoder):
        return None
    if settings.pair_encoding == "apart":
        encoder.without_dense("pair_encoding is apart, which saves only the encoder", findings)
        return None
    if not can_pool(encoder.config):
        encoder.without_dense("its type cannot be saved with them", findings)
        return SentenceHead() if encoder.reads_last_token else None
    if settings.pooling != encoder.own_pooling or "mean_sqrt_len_tokens" in encoder.pooling.modes:
        head = encoder.without_dense("they were trained on another pooling", findings)
    else:
        head = encoder.head(is_cut, findings)
    if encoder.config.model_type == "modernbert":  # its own dense layer would be random
        return head
    is_raw_first_token = settings.pooling == encoder.own_pooling == "first"
    return head if head.weights or is_raw_first_token else None


def _is_decoder(config: Any) -> bool:
    return config.model_type in model_types("CAUSAL_LM") and config.model_type not in model_types("MASKED_LM")


def _modules(folder: Path) -> list[Module]:
    """Where there is no list of them, their folders' names tell."""
    if (path := folder / "modules.json").is_file():
        return _read(path, list[Module])
    names = sorted(path.name for path in folder.glob("[1-9]_*") if path.is_dir())
    return [Module(path=name, type=name[2:]) for name in names]


def _pooling_config(path: Path) -> PoolingConfig:
    """A copy without its subfolders gets the library's default."""
    if not path.is_file():
        return PoolingConfig()
    config, flags = _read(path, PoolingConfig), read_json_object(path)
    modes = [mode for flag, mode in MODE_FLAGS.items() if flags.get(flag)]
    return config.model_copy(update={"pooling_mode": modes}) if modes and "pooling_mode" not in flags else config


def _dense_weights(folder: Path) -> Path | None:
    files = (folder / name for name in WEIGHT_NAMES)
    return next(filter(Path.is_file, files), None) if (folder / "config.json").is_file() else None


def _read(path: Path, kind: type[Content]) -> Content:
    try:
        return TypeAdapter(kind).validate_json(path.read_bytes())
    except ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
        raise UserError(f"Not as sentence-transformers writes it ({cause}). Copy the model again.", str(path)) from None
