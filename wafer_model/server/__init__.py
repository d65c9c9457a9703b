"""The wafer model as a system on the network, and the protocol that reaches it."""

import os

# gRPC's core reads this on import. Its own log would repeat, less clearly, what our errors say.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
