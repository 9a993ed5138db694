"""Pipeline parallelism: cutting a model into stages, predicting them, and running them."""
