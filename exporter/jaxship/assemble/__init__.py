"""What goes around the modules: the graph with its checks, padding, processors and variables, or a single file."""
