"""Tacotron 2: from recordings and their transcripts to speech."""
