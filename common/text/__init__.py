"""What recipes on a pretrained text encoder share: loading it, giving it a head, and packing its rows."""
