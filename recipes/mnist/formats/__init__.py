"""The layouts of MNIST-like data."""
