"""Goldens: cases stored with what the reference made of them, to judge another machine or version against."""
