"""Decides whether a call may run: the config's rules, caller limits, rib policies and approvals."""
