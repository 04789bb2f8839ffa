"""Memory that agents share. An entry is only evidence until the operator promotes it to an instruction."""
