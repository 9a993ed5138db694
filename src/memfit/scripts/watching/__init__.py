"""Follow a script from outside: its phases, steps, batches and leaks, and when it has shown enough."""
