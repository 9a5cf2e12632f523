"""Imported once by the fork server, so that each command it starts skips six seconds of imports."""

import gc
import importlib

from bertsmith.startup import prepare_process

prepare_process()
# Not `launching`, which reads its environment variables on import.
for module in (
    "bertsmith.commands.training",
    "bertsmith.commands.submitting",
    "bertsmith.training.run",
    "bertsmith.serving.server",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.bert.tokenization_bert",
    "transformers.models.roberta.modeling_roberta",
    "transformers.models.bert.modeling_bert",
):
    importlib.import_module(module)

# Each of these would cost every command a further third of a second.
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("bert")
for name in ("classifier.html", "page.html", "parts.html", "classifier.md"):
    importlib.import_module("bertsmith.evaluation.report.pages").templates(name.endswith(".html")).get_template(name)
gc.freeze()
