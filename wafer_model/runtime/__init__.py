"""A wafer with an artifact loaded, and the host's side of a step."""
