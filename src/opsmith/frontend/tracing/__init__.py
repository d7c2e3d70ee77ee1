"""What a body computes with: traced values, their sizes, dtypes and memory."""
