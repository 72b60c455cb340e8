"""Short programs that show samestep in other hands. docs/own-work.md explains them."""
