"""What the read-only commands say about a snapshot. Nothing here does I/O."""
