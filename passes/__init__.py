"""The passes that take nn to placed and routed PE programs."""
