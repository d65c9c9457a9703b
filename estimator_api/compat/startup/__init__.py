"""Put on PYTHONPATH by the launchers' --compat."""
