"""Turns a DataService into a dispatcher, workers and their Services."""
