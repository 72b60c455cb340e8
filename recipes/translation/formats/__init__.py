"""Finds and reads parallel text: which files hold which split and languages, and their sentence pairs."""
