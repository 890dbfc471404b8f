"""Timing engines side by side: cases, engines, worker processes, results and tables."""
