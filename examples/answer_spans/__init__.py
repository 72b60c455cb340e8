"""Finds the answer to a question in a paragraph, from SQuAD's JSON."""
