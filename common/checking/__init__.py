"""The work of `samestep verify`, `samestep replay` and `samestep doctor`. Training needs none of it."""
