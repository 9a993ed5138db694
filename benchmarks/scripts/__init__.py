"""Predictions for unchanged scripts."""
