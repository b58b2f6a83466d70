"""Private. The parent's side: plan, supervise workers, deal rounds."""
