"""Starting the replicas, and the training loop that each of them runs."""
