"""One call as plain data, and how such calls are drawn and built."""
