"""Token classification: named entities, parts of speech, or any other tag for each word."""
