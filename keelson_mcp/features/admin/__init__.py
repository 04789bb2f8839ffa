"""The operator's commands and pages for the core: status, doctor, backup, the ledger, secrets and trust."""
