"""Samplers and retrofits, for code that builds its own DataLoader."""
