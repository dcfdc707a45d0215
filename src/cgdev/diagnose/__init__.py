"""Proof and diagnosis: what the kernel, the hardware and the processes say, against the ledger."""
