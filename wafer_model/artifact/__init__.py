"""The artifact's files. docs/artifact.md describes them."""
