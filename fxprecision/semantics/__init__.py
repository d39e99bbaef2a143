"""What torch calls mean, and what a policy does to them, in graphs and eager code alike."""
