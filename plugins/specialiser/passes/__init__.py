"""Functions from one schedule to the next. assemble.py lists them in their order, and only `emit` makes source."""
