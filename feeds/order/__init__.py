"""Pure arithmetic on numpy: no storage, no Ray, no torch."""
