"""What people read: progress in the console, summaries, plots and HTML reports."""
