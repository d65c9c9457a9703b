"""Loading: traces the routes, pairs sends with receives, and proves that a phase can run."""
