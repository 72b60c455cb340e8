"""Finds and reads the user's tables: which files are the splits, and which columns are texts and labels."""
