"""One module a file format. Each turns a file into a Table of text cells."""
