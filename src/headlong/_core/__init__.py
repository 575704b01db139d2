"""What every layer shares: the description of a call, and the limits on it."""
