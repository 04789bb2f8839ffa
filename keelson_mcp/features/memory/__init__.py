"""What agents learn, kept for one another: as evidence, until the operator makes it an instruction."""
