"""Finds where two models part: lines them up by their values, and judges each part on the reference's inputs."""
