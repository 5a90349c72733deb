"""The HTTP fronts. They translate and forward; all policy is the engine's."""
