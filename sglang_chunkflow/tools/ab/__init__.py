"""`chunkflow ab`: the same requests on several servers, and the report of them."""
