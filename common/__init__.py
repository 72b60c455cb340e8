"""What every recipe shares. Nothing here knows a recipe or a model."""

from common.runtime.moved import serve_old_names

serve_old_names()
