"""The families of devices. Outside this package no code knows one vendor from another."""
