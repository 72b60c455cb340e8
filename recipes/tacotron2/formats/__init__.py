"""The layouts of speech corpora: lists of recordings with their transcripts."""
