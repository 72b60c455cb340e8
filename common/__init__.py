"""What every recipe shares. Nothing here knows a recipe or a model."""
