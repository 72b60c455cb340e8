"""What people read about runs: the report, the model card and the comparison. It imports no torch."""
