"""Each saver beside plain transformers."""
