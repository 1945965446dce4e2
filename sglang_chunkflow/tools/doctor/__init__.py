"""`chunkflow doctor`: gathering facts about a host, and judging them."""
