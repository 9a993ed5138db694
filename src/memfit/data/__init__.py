"""Users' data: read as records, tokenized once, and served as batches."""
