"""Buffer leases, shared memory and this process's share of the machine."""
