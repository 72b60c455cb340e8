"""Causal language models: pretraining on text, and fine-tuning on chats."""
