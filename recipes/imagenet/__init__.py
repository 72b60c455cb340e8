"""Image classification, from a folder of a few hundred photos up to ImageNet."""
