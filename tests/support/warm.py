"""Imported once by the fork server, so that each command it starts skips six seconds of imports."""

import gc
import importlib

from bertsmith.process import prepare_process

prepare_process()
# Not `training.worker`, which reads its environment variables on import.
for module in (
    "bertsmith.commands.check",
    "bertsmith.commands.predict",
    "bertsmith.commands.train",
    "bertsmith.commands.submit",
    "bertsmith.training.run",
    "bertsmith.serving.server",
    "bertsmith.serving.predictor",
    "bertsmith.tasks.classification.task",
    "bertsmith.tasks.lm.task",
    "bertsmith.tasks.ner.task",
    "bertsmith.tasks.regression.task",
    "bertsmith.tasks.classification.label_checks",
    "onnxruntime",
    "torch.onnx",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.bert.tokenization_bert",
    "transformers.models.roberta.modeling_roberta",
    "transformers.models.bert.modeling_bert",
):
    importlib.import_module(module)

# Each of these would cost every command a further third of a second.
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("bert")
page, report = (importlib.import_module(f"bertsmith.{name}") for name in ("report", "tasks.classification.report"))
page.load_template(report.TEMPLATES / "card.md")
for name in ("page.html", "parts.html"):
    page.load_template(report.TEMPLATES / "report.html").environment.get_template(name)
gc.freeze()
