"""Matrix products and implicit convolutions."""
