"""Private. The child's side: one stage on request, and the only clock."""
