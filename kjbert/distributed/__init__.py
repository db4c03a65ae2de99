"""A job in several processes: how they meet, decide together and sum arrays."""
