"""What a run keeps in its model_dir: checkpoints and event files."""
