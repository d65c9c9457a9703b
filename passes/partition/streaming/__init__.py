"""Weight streaming: the weights stay with the host, and layers take the fabric in turn."""
