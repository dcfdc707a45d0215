"""A lease inside a container: edits to an OCI bundle, and CDI specs."""
