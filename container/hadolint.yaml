ignored:
  - DL3008 # Debian drops a package's old versions, so a pinned one soon fails to install
