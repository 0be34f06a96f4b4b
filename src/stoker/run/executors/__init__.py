"""Where a task runs: the calling thread, threads, processes or Ray actors."""
