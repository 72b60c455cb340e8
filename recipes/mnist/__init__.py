"""The smallest recipe: a convolutional network on MNIST and its like."""
