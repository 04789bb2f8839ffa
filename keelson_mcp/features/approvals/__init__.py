"""Lets the operator approve or reject the calls that a policy holds back."""
