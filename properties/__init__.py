"""From a case to a verdict: strategies, inputs, judges, and the families of properties."""
