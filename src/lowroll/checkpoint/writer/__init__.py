"""The writer of checkpoints in any dialect, which is the inverse of `checkpoint/reader.py`."""
