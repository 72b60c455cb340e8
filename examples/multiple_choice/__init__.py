"""Chooses the right one of several endings to a prompt."""
