"""Fine-tunes a Hugging Face encoder to classify or score texts and text pairs."""
