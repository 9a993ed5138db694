"""The planner. Linux only."""
