"""The layouts of image data: folders of classes, Kaggle's ImageNet, and data sets that are given by name."""
