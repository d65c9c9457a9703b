"""A job of several tasks: the launchers, the chief, and the workers that feed it."""
