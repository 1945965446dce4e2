"""Built-in models, and real servers run against each other."""
