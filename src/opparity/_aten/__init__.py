"""What is known about each ATen operator: how it rounds, its formula, and which results it leaves open."""
