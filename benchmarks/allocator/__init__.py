"""The model of PyTorch's caching allocator."""
