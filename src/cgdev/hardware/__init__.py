"""What the node has: its PCI topology, each family's devices, and their names."""
