"""Coverage monitoring: the outcome ledger, drift detectors and root-cause analysis."""
