"""Files to rows, labels and tokens, and the plan of each update."""
