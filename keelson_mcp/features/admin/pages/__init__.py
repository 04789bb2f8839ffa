"""The Ledger and Tools pages. `NAME.py` declares a page, and `NAME_views.py` builds what it shows."""
