"""The trainer's side: the Loader, its position, and how steps reach it."""
