"""The workloads, by theme. Each module lists its own in `WORKLOADS`."""
