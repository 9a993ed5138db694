"""From a simulated run to a forecast: the tracker, findings, the verdict and step times."""
