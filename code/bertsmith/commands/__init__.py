"""What each command does, in order. Heavy imports wait until the quick checks have passed."""
