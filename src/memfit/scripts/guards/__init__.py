"""Keep a simulated run from harming the user's work. This is not a sandbox."""
