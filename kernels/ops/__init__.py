"""The op table, one module for each family."""
