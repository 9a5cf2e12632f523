"""Starting the replicas, and the loop that each of them runs."""
