"""The memory of LoRA on a small decoder, and from that an estimate for a large one. `make bench-tasks` runs it."""

import itertools

import numpy as np
import torch
import transformers

from bertsmith.data.store import Tokens
from bertsmith.models.classifier import Classifier
from bertsmith.models.load import LoadedModel
from bertsmith.models.lora import add_adapters

SMALL, RANK = "HuggingFaceTB/SmolLM2-135M-Instruct", 16
MEASURED_TOKENS, PASS_TOKENS = 512, 2048


def adapted(config):
    config.pad_token_id = 0
    model = transformers.AutoModelForSequenceClassification.from_config(config, dtype=torch.float32)
    add_adapters(LoadedModel(model, frozenset(), {}), RANK, torch.bfloat16)
    return model


def state_bytes(model):
    """A trained weight also has a gradient, and AdamW's two moments."""
    return sum(each.nbytes * (4 if each.requires_grad else 1) for each in model.parameters())


def pass_bytes(model):
    """The most that one forward and backward pass holds at a time, by torch's own count of its tensors."""
    model.gradient_checkpointing_enable({"use_reentrant": False})
    network, tokens = Classifier(model).train(), Tokens([np.arange(1, MEASURED_TOKENS + 1)])
    with torch.profiler.profile(profile_memory=True) as profile:
        with torch.autocast("cpu", torch.bfloat16):
            logits = network(tokens)
        logits.sum().backward()
    events = (each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]")
    return max(itertools.accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))


def main():
    small, large = transformers.AutoConfig.from_pretrained(SMALL), transformers.MistralConfig()
    model = adapted(small)
    state, activations = state_bytes(model), pass_bytes(model)
    print(f"{SMALL}: {state / 1e9:.2f} GB of state, and {activations / 1e9:.3f} GB for {MEASURED_TOKENS} tokens")
    # A pass holds each layer's input, and one layer's feed-forward activations. Take whichever grows more.
    growth = max(
        large.num_hidden_layers * large.hidden_size / (small.num_hidden_layers * small.hidden_size),
        large.intermediate_size / small.intermediate_size,
    )
    with torch.device("meta"):
        state = state_bytes(adapted(large))
    activations *= growth * PASS_TOKENS / MEASURED_TOKENS
    print(f"Mistral 7B: {state / 1e9:.1f} GB of state, and an estimated {activations / 1e9:.1f} GB for {PASS_TOKENS}")


if __name__ == "__main__":
    main()
