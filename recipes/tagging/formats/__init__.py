"""Reads tagged sentences from the published layouts."""
