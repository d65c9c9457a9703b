"""What the passes need to know about a model or a fabric. Nothing here changes the IR."""
