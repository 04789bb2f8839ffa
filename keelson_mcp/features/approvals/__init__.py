"""Where the operator answers the calls that a policy holds back."""
