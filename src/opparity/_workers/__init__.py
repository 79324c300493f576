"""Worker processes, on this machine or a cluster. Their messages are opaque here, so this loads without torch."""
