"""Masked-word prediction, made from the BERT recipe."""
