"""What the daemon keeps up to date between one event and the next."""
