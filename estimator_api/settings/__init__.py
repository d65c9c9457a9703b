"""What users set in params.yaml and by flags, checked and in plain form."""
