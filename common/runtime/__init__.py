"""What surrounds a command: errors, logs, stop signals, its launcher and its run folder."""
