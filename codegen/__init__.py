"""The artifact and the compile report, made from the final IR."""
