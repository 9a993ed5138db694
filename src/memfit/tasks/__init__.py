"""What a model is trained to do. Each file here is one task: `causal_lm.py` is `--task causal-lm`."""
