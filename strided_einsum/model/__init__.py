"""Hardware records and analytical cost models."""
