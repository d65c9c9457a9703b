"""How each op is tiled on each rectangle that it might get, and at what price."""
