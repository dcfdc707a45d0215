"""The kernel's side: finding, making and removing cgroups, and filtering on v1 and v2."""
