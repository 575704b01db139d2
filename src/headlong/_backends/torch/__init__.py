"""Plain PyTorch in tiles, for every call on any device."""
