"""Promises, findings, verdicts and corrections. Nothing here does I/O."""
