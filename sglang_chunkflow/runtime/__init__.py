"""One rank's decisions through a request. `streamer.py` has the whole loop."""
