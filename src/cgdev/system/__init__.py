"""Linux plumbing that knows no device: files, processes, child programs and syslog."""
