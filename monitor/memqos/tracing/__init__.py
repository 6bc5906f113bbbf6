"""The BPF programs: loading, pinning, and reading what they record."""
