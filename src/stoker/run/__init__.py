"""The window of tasks in flight, and the executors behind it."""
