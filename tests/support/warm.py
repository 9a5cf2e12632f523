"""Imported once by the fork server, so that each command it starts skips six seconds of imports."""

import importlib

from bertsmith.startup import prepare_process

prepare_process()
for module in (
    "bertsmith.commands.training",
    "bertsmith.commands.submitting",
    "bertsmith.training.run",
    "bertsmith.serving.server",
    "sklearn.metrics",
    "transformers.models.bert.modeling_bert",
):
    importlib.import_module(module)
