"""Whether a call may run: the config's rules, a caller's reach, ribs' verdicts, and the operator's answer."""
