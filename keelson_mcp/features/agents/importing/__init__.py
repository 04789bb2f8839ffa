"""`import`: turning the servers in agents' configs into entries of ours."""
