"""The kernel's side: where the cgroups are, their life, and one `enforce` over v1 and v2."""
