"""Starting the replicas on one host or many, watching them, and saying why they ended."""
