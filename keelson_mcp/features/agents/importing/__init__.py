"""`import`: turns the servers in agents' configs into entries of our config."""
