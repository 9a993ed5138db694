"""Start a script in a process of its own, and bring its forecast back."""
