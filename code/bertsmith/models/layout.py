"""Where each file of a model lies. No other module spells these names."""

from dataclasses import dataclass, field
from pathlib import Path

CHECKPOINT = "model_out"
MANIFEST = "bertsmith.json"
TRAINED_ROWS = "trained_rows.npy"
ONNX_FOLDER = "onnx"
GRAPHS = {"onnx": "model.onnx", "int8": "model_int8.onnx"}  # by engine
ARRIVING = ".bertsmith-arriving"  # in a model folder: a whole model that is taking the place of the one around it


@dataclass(frozen=True)
class Layout:
    """A transformers checkpoint, and the folder that holds what training saved beside it.

    For a plain checkpoint the two are the same folder.
    """

    root: Path
    checkpoint: Path
    suffix: str = field(default="", kw_only=True)  # of the files that each of several targets has

    @staticmethod
    def of(root: Path) -> "Layout":
        """Of the folder that training writes."""
        return Layout(root, root / CHECKPOINT)

    @staticmethod
    def around(checkpoint: Path) -> "Layout":
        """Of any folder with a config.json."""
        return Layout(checkpoint.parent if checkpoint.name == CHECKPOINT else checkpoint, checkpoint)

    def of_target(self, suffix: str) -> "Layout":
        return Layout(self.root, self.checkpoint, suffix=suffix)

    @property
    def is_trained(self) -> bool:
        """By bertsmith or by fast-bert."""
        return self.root != self.checkpoint

    @property
    def is_ours(self) -> bool:
        return self.has(self.manifest_file)

    def has(self, file: Path) -> bool:
        """Whether training saved it. In a plain checkpoint, a file of that name is somebody else's."""
        return self.is_trained and file.is_file()

    def name_of(self, file: Path) -> str:
        """As the manifest's checksums and an archive name it."""
        return file.relative_to(self.root).as_posix()

    @property
    def config(self) -> Path:
        return self.checkpoint / "config.json"

    @property
    def card(self) -> Path:
        return self.checkpoint / "README.md"

    @property
    def manifest_file(self) -> Path:
        return self.root / MANIFEST

    @property
    def settings_file(self) -> Path:
        return self.root / "model_config.json"

    @property
    def label_file(self) -> Path:
        return self.root / f"labels{self.suffix}.csv"

    @property
    def tag_file(self) -> Path:
        """Of an entity model."""
        return self.root / "labels.txt"

    @property
    def centroids(self) -> Path:
        return self.root / f"landmarks{self.suffix}.safetensors"

    @property
    def column_weights(self) -> Path:
        return self.root / "columns.safetensors"

    @property
    def trained_rows(self) -> Path:
        return self.root / TRAINED_ROWS

    @property
    def side_files(self) -> tuple[Path, ...]:
        """All that loading the model may read beside its checkpoint."""
        return (
            self.manifest_file,
            self.settings_file,
            self.label_file,
            self.tag_file,
            self.centroids,
            *sorted(self.root.glob(self.of_target("-*").centroids.name)),
            self.column_weights,
            self.trained_rows,
        )

    @property
    def onnx(self) -> Path:
        return self.root / ONNX_FOLDER

    def graph(self, engine: str) -> Path:
        return self.onnx / GRAPHS[engine]
