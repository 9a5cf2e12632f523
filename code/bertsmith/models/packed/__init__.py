"""The padding-free forward pass. It runs transformers' own modules, so what is saved is an ordinary checkpoint."""
