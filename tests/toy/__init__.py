"""A tiny recipe with all that the core must handle: lengths, two loss terms, BatchNorm, noise and faults."""

import recipes  # noqa: F401  It sets a rank up as for any recipe.
