"""The benchmark `requests`."""
