"""Exports the models of Hugging Face's transformers. Nothing here knows one architecture."""
