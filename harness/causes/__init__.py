"""Text to a cause. The causes themselves are data, in catalogue/."""
