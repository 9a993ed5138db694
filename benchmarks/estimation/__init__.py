"""Predictions for jobs that are given by flags."""
