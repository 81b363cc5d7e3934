"""Conformal prediction on arrays: nonconformity scores, quantiles, calibration and metrics."""
