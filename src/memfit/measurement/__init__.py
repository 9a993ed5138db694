"""Real runs on a real device, and calibration."""
