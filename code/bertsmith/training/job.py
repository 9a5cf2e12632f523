"""All that a replica needs to know, as the launcher hands it over."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from bertsmith.data.label_set import LabelSet
from bertsmith.layout import Hosts, Outputs
from bertsmith.models.source import Start
from bertsmith.preflight.preparation import Prepared
from bertsmith.settings.schema import Settings

Precision = Literal["fp32", "fp16", "bf16"]


class Job(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())

    settings: Settings
    label_set: LabelSet | None  # None for a language model
    prepared: Prepared
    origins: dict[str, str]  # of the settings that were given
    warnings: list[str]
    data_title: str
    start: Start
    digests: dict[str, str]  # of the rows and the starting model
    hosts: Hosts | None
    labels_metadata: Path | None
    outputs: Outputs
    device_type: Literal["cpu", "cuda"]
    precision: Precision
    progress_bar: bool

    @property
    def local_replicas(self) -> int:
        return self.prepared.plan.replicas // (len(self.hosts.names) if self.hosts else 1)

    @property
    def first_rank(self) -> int:
        """Of this host's replicas."""
        return self.hosts.rank * self.local_replicas if self.hosts else 0
