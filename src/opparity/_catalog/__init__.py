"""What can be called. Each family is one module, and declaring an operator registers it."""
