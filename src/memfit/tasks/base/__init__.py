"""What all tasks share. It has a folder of its own because every file one level up is taken for a task."""
