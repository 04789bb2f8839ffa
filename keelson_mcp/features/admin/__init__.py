"""The operator's view of the core: status, doctor, backup, the ledger, secrets, trust and approvals."""
