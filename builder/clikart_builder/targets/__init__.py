"""What each backend gets: profiles, TensorRT plans and the CPU graph."""
