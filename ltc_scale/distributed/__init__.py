"""Where a process runs: its device, and its place among the ranks of a job."""
