"""The one way to start, call and end a worker process."""
