"""Answer sets, triple checks, proposals, explanations and exports."""
