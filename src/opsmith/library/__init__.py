"""Running operators that are made from schema files."""
