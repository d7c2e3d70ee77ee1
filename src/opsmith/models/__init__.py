"""What all models have in common, whatever their format."""
