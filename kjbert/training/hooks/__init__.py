"""What happens between the steps: validation, checkpoints, the history and the clock."""
