"""The concat layout: the graph keeps its past and present tensors, and two buffers swap."""
