"""Other programs' files into events, and back."""
