"""What each operator costs, from a running program or from a saved trace. Only `live` imports torch."""
