"""The benchmark: kjbert and its peers, timed while they take short turns."""
