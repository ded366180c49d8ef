"""Writing a model in a dialect: the inverse of `checkpoint/reader.py`."""
