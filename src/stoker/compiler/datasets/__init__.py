"""The plan for each kind of Dataset."""
