"""The xDSL dialects that a model passes through: nn, kernel, fabric and pe."""
