"""What the two search tasks, `Embedding` and `Ranking`, are made of."""
