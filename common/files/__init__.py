"""Reading what users bring, and writing so that a crash loses nothing."""
