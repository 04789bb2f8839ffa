"""A run's life: which node goes next, what is committed when, and how a run pauses, resumes and ends."""
