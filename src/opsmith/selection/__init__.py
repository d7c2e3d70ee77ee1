"""Which operators and dtypes a model uses: the files that say so, and recording them."""
