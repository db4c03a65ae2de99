"""`kjbert sweep`: turns flags into trials, runs them as processes, and compares their scores."""
