"""Turn timed calls into estimates and confidence intervals. The functions here use no files and no clock."""
