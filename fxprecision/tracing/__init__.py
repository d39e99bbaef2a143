"""One eager run of a model as a single graph, and `explain`."""
