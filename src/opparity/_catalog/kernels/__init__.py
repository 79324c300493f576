"""Calls for the ATen overloads that no other entry leads to, by subject."""
