"""The parts that drafters are composed of."""
