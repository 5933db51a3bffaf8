"""Where the time of a step goes, and how near it is to what the hardware can multiply."""
