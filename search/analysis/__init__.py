"""Results, Pareto fronts, effects and recommendations, derived from a study's records."""
