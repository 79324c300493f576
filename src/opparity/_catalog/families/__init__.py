"""One module a family. The module's name is the one that `@family` selects."""
