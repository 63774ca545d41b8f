"""Public functions that take tensors, and build or use a mask in one call."""
