"""The callable objects that users hold."""
