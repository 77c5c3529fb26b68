"""What engines share about settings, processes and devices."""
