"""A model as a graph of calls that can be run in pieces, whether it was traced or read from a file."""
