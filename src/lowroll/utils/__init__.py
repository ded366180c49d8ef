"""Plumbing that knows nothing of models: devices, memory, files, documents and progress."""
