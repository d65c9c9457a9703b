"""The artifact's files. docs/internals/artifact.md describes them."""
