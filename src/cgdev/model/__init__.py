"""Plain data and pure rules: devices, the whitelist, a job's variables, findings."""
